"""Finds a model among those that Ollama has pulled. Nothing is downloaded."""

import json
import os
import re
from pathlib import Path
from typing import Any

from hw_plugin import Refusal
from hw_plugin.formats.gguf import SYSTEM_PROMPT, Found

NAME = re.compile(r"ollama\s*:\s*(\S+)", re.IGNORECASE)
# A user's own store, and those of the service as it is installed by script, package and snap.
_USUAL_PLACES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
_OFFICIAL = "registry.ollama.ai", "library"
_LAYER = "application/vnd.ollama.image."
_SAMPLING = {"temperature": "temp", "repeat_penalty": "penalty_repeat"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


def _whole_name(name: str) -> tuple[str, ...]:
    """Returns a model name's host, namespace, model and tag, with Ollama's defaults."""
    *above, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    return *_OFFICIAL[: max(2 - len(above), 0)], *above, model, tag or "latest"


def _short_name(manifest: Path) -> str:
    *above, tag = manifest.parts[-4:]
    return f"{'/'.join(above)}:{tag}".removeprefix(f"{_OFFICIAL[0]}/").removeprefix("library/")


def _manifest(name: str) -> Path:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip(" \t\r\n\"'")
    stores = [os.path.expanduser(place) for place in ([chosen] if chosen else _USUAL_PLACES)]
    readable = (Path(store) for store in stores if os.access(f"{store}/manifests", os.R_OK))
    manifests = [path for store in readable for path in sorted(store.glob("manifests/*/*/*/*"))]
    for path in manifests:
        if tuple(map(str.lower, path.parts[-4:])) == _whole_name(name):
            return path
    raise Refusal(
        f"Ollama's store has no model {name}. "
        + (
            f"It has: {', '.join(map(_short_name, manifests))}."
            if manifests
            else f"No models could be read in {', '.join(stores)}."
        )
        + f" Run `ollama pull {name}`, or set OLLAMA_MODELS to the store's folder."
    )


def _blobs(manifest: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for layer in json.loads(manifest.read_bytes())["layers"]:
        if not re.fullmatch("sha256[:-][0-9a-fA-F]+", layer["digest"]):
            raise ValueError(f"{layer['digest']!r} is not a digest")
        blob = manifest.parents[4] / "blobs" / layer["digest"].replace(":", "-")
        found.setdefault(layer["mediaType"].removeprefix(_LAYER), blob)
    return found


def _settings(blobs: dict[str, Path]) -> dict[str, Any]:
    """Returns a Modelfile's sampling parameters and system prompt, as GGUF keys."""
    given = json.loads(blobs["params"].read_bytes()) if "params" in blobs else {}
    found = {f"general.sampling.{key}": given[n] for n, key in _SAMPLING.items() if n in given}
    return found | (
        {SYSTEM_PROMPT: blobs["system"].read_text("utf-8")} if "system" in blobs else {}
    )


def find(name: str) -> Found:
    manifest = _manifest(name)
    try:
        settings = _settings(blobs := _blobs(manifest))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refusal(f"{manifest} cannot be used ({error}). Run `ollama pull {name}`.") from error
    if "model" not in blobs:
        raise Refusal(f"Ollama's {name} has no GGUF file here. Pull a tag that is one.")
    if "adapter" in blobs:
        raise Refusal(
            f"Ollama's {name} has an adapter, which vLLM cannot read. Serve its base model, with "
            "the adapter in PEFT's format and --enable-lora."
        )
    towers = [*filter(None, [blobs.get("projector")])]
    return Found(blobs["model"], towers, settings, blobs.get("draft"))
