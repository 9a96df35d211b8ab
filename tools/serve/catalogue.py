"""The models that may be asked for: those on the command line, and those in the YAML file."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from hw_plugin import Refusal
from hw_plugin.formats.gguf import locate
from hw_plugin.startup import mistakes

_MOST_BYTES = 1 << 20
_PART = re.compile(r"-(\d{5})-of-\d{5}$")


@dataclass
class Model:
    source: str  # As `vllm serve` takes it.
    names: list[str]  # Its own, and then its aliases.
    flags: dict[str, Any] = field(default_factory=dict)  # As in vLLM's own --config.
    adapters: list[str] = field(default_factory=list)
    loads: int = 0  # How many of its servers have become ready.
    max_model_len: int | None = None  # What the last of them had.

    @property
    def name(self) -> str:
        return self.names[0]


def _gguf_files(folder: Path) -> Iterator[Model]:
    for path in sorted(folder.iterdir()):
        if (
            path.suffix.lower() == ".gguf"
            and path.name[0] != "."
            and not locate.is_mmproj(path.name)
        ):
            part = _PART.search(path.stem)
            if not part or int(part[1]) == 1:
                yield Model(str(path), [_PART.sub("", path.stem)])


def _models_at(given: str) -> list[Model]:
    name = given if os.path.exists(given) else given.strip()
    mistakes.check_exists(name)
    source = os.path.expanduser(name)
    folder = Path(source)
    if folder.is_dir() and not any((folder / x).exists() for x in ("config.json", "params.json")):
        if models := [*_gguf_files(folder)]:
            return models
        raise Refusal(f"The folder {name!r} has neither a config.json nor any GGUF file.")
    return [Model(source, [name])]


def _texts(value: object, what: str) -> list[str]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    texts = [item.strip() if isinstance(item, str) else "" for item in items]
    if not all(texts) or any(text.startswith("-") for text in texts):
        raise Refusal(f"{what} must be text that starts with no dash. Put a number in quotes.")
    return texts


def _entry(entry: object, place: str) -> list[Model]:
    entry = {"model": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict):
        raise Refusal(f"{place} must be a model's name, or have `model:` and its flags.")
    flags = {str(key).strip().lstrip("-").lower().replace("_", "-"): x for key, x in entry.items()}
    if len(flags) < len(entry):
        raise Refusal(f"{place} has one key under two spellings.")
    source, *names = (
        _texts(flags.pop(key, None), f"`{key}` in {place}")
        for key in ("model", "name", "served-model-name", "aliases")
    )
    if len(source) != 1:
        raise Refusal(f"{place} needs one `model:`, as `vllm serve` takes it.")
    if empty := [key for key, value in flags.items() if value is None]:
        raise Refusal(f"`{empty[0]}` in {place} has no value.")
    models = _models_at(source[0])
    if any(names) and len(models) > 1:
        raise Refusal(f"{place} gives one name to a folder of several models.")
    for model in models:
        model.names = [*dict.fromkeys([*(names[0] + names[1] or model.names), *names[2]])]
        model.flags = flags
    return models


class _Loader(yaml.SafeLoader):
    """Rejects duplicate keys, as when a list lacks a dash. PyYAML would keep the last one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key in (key for key, count in keys.items() if count > 1):
            raise yaml.MarkedYAMLError(
                problem=f"`{key}` is there twice", problem_mark=node.start_mark
            )
        return super().construct_mapping(node, deep)


def _in_file(path: Path) -> Iterator[Model]:
    try:
        with path.expanduser().open("rb") as file:
            if len(text := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise Refusal(f"{path} is over {_MOST_BYTES >> 20} MiB.")
        found = yaml.load(text, _Loader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise Refusal(f"Cannot read {path}: {error}") from error
    top = {str(key).lower(): x for key, x in found.items()} if isinstance(found, dict) else {}
    if [*top] != ["models"] or not isinstance(top["models"], list):
        raise Refusal(f"{path} must have one key, `models:`, with a list under it.")
    for number, entry in enumerate(top["models"], 1):
        yield from _entry(entry, f"entry {number} of {path}")


def by_name(models: Sequence[Model]) -> dict[str, Model]:
    named = [(name, model) for model in models for name in (*model.names, *model.adapters)]
    for name, count in Counter(name for name, _ in named).items():
        if count > 1:
            raise Refusal(f"Two models are called {name!r}. Give one a `name` in a --config file.")
    return dict(named)


def read(given: Sequence[str], config: Path | None) -> list[Model]:
    models = [model for name in given for model in _models_at(name)]
    models += _in_file(config) if config else ()
    if not models:
        raise Refusal("Name a model, or give a --config file.")
    by_name(models)
    return models
