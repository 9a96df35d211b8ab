"""Opens a GGUF file, or all the parts of a split one, and checks that it is whole."""

import math
import mmap
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import gguf
import numpy as np
from gguf import GGUFValueType

from hw_plugin import Refusal

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Real files have under a hundred keys, a few thousand tensors, and lists of under a million.
_MOST_ENTRIES, _MOST_ITEMS, _MOST_DIMS = 1 << 16, 1 << 22, 4
_REQUIRED: Any = object()


class _Reader(gguf.GGUFReader):
    """A faster, checked reader: gguf's trusts a header's counts and is slow on a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError(f"it ends after {len(self.data):,} bytes, before all that it lists")
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        tensors = self.fields["GGUF.tensor_count"].contents()
        if max(count, tensors) > _MOST_ENTRIES:
            raise ValueError(f"its header claims {count:,} keys and {tensors:,} tensors")
        return super()._build_fields(offs, count)

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        shape, offset = field.parts[3].tolist(), int(field.parts[5][0])
        # No type has under one bit a weight. gguf's own arithmetic would wrap around.
        size = math.prod(shape) if 0 < len(shape) <= _MOST_DIMS else 0
        if not size or offset + size // 8 > len(self.data):
            raise ValueError(f"it is too short for {field.name}, of shape {shape[:_MOST_DIMS]}")
        return field

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, at = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if count > _MOST_ITEMS or kind == GGUFValueType.ARRAY:
            raise ValueError(f"its header claims a list of {count:,} of type {kind.name}")
        if kind == GGUFValueType.STRING:
            parts, data = [], np.asarray(self.data)
            view = data.data
            for _ in range(count):
                start = at + 8
                if (at := start + int.from_bytes(view[at:start], "little")) > len(data):
                    raise ValueError("it ends within its header")
                parts.append(data[start:at])
        else:
            parts = [self._get(at, self.gguf_scalar_to_np[kind], count)]
            at += parts[0].nbytes
        return at - orig_offs, parts, [*range(len(parts))], [GGUFValueType.ARRAY, kind]

    def _push_field(self, field: gguf.ReaderField, skip_sum: bool = False) -> int:
        if len(field.types) == 1 and field.types[0] == GGUFValueType.FLOAT32:
            # So that 1e-06 is that, and not 9.999999974752427e-07.
            field.parts[-1] = np.array([float(str(field.parts[-1][0]))])
        return super()._push_field(field, skip_sum)


def refuse_file(path: Path, cause: str, remedy: str) -> NoReturn:
    raise Refusal(f"vllm-hw-plugin cannot run the GGUF file {path.name}, as {cause}. {remedy}.")


def _read(path: Path) -> _Reader:
    try:
        return _Reader(path)
    except OSError as error:
        refuse_file(path, f"it cannot be read ({error.strerror})", f"Put it at {path}")
    except (ValueError, KeyError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error):
            refuse_file(path, "it has an unknown type of tensor", "Run `pip install -U gguf`")
        cause = str(error) if str(error).startswith("it") else f"it is damaged ({error})"
        refuse_file(path, cause, "Download it again")


def part_of(name: str, number: int) -> str:
    return SPLIT.sub(lambda found: f"-{number:05}-of-{found[2]}", name)


class File:
    def __init__(self, path: Path) -> None:
        """Opens the file. `path` may be any part of a split file."""
        self.path = path.with_name(part_of(path.name, 1))
        first = _read(self.path)
        # A value stays a ReaderField until it is asked for, since a vocabulary is slow to decode.
        self.keys: dict[str, Any] = dict(first.fields)
        self._asked: set[str] = set()
        count = self.get("split.count", 1) or 1
        if count > 1 and not SPLIT.search(path.name):
            cause = f"it is one of {count} parts"
            refuse_file(path, cause, f"Name them as in MODEL-00001-of-{count:05}.gguf")
        self.parts = [path.with_name(part_of(path.name, n + 1)) for n in range(count)]
        readers = [first, *map(_read, self.parts[1:])]
        self._maps: list[Any] = [reader.data.base for reader in readers]
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        if len(self.tensors) != self.get("split.tensors.count", len(self.tensors)):
            refuse_file(path, "its parts do not belong together", "Download them again")
        self.architecture: str = self.get("general.architecture")
        # An older Ollama keeps an MTP module's tensors apart from the layers.
        self.mtp = {name: each for name, each in self.tensors.items() if name.startswith("mtp.")}

    @property
    def name(self) -> str:
        """The model's name, in a form that ignores letter case and punctuation."""
        return re.sub(r"\W|_", "", self.get("general.name", "")).lower()

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """Returns a key's value. A leading dot stands for the architecture's prefix."""
        self._asked.add(key := self.whole_key(key))
        if key not in self.keys:
            if default is _REQUIRED:
                refuse_file(self.path, f"it lacks {key}", "Convert it with a recent llama.cpp")
            return default
        if isinstance(field := self.keys[key], gguf.ReaderField):
            try:
                self.keys[key] = field.contents()
            except UnicodeDecodeError:
                refuse_file(self.path, f"its {key} is not UTF-8", "Download it again")
        return self.keys[key]

    def assume(self, values: Mapping[str, object]) -> None:
        """Gives these values to the keys that the file lacks."""
        self.keys = {self.whole_key(key): value for key, value in values.items()} | self.keys

    def rename_tensors(self, patterns: Mapping[str, str]) -> None:
        for old, new in patterns.items():
            self.tensors = {re.sub(old, new, name): each for name, each in self.tensors.items()}

    def release_pages(self) -> None:
        """Drops the mapped pages, which count as our memory. They can be read again."""
        for mapped in self._maps:
            mapped.madvise(mmap.MADV_DONTNEED)

    def whole_key(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key

    def unread(self, start: str) -> list[str]:
        """Returns the keys with this prefix that `get` has not been asked for."""
        start = self.whole_key(start)
        return [key for key in self.keys if key.startswith(start) and key not in self._asked]

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns a tensor's shape in torch's order, which is the reverse of GGUF's."""
        if name not in self.tensors:
            refuse_file(self.path, f"it lacks {name}", "Download or convert it again")
        return tuple(reversed(self.tensors[name].shape.tolist()))

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def first(self, ending: str) -> tuple[int, ...] | None:
        """Returns the shape of the first tensor whose name has this ending, or None."""
        return next((self.shape(name) for name in self.tensors if name.endswith(ending)), None)
