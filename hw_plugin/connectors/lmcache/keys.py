"""Adds to LMCache's keys what its own leave out: which weights, adapter and tenant.

The scheduler tags a request with its `cache_salt` and its LoRA adapter. Keys are made in the
workers, which add the tag of the weights that they hold.
"""

from __future__ import annotations

import functools
import hashlib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm.lora.utils import get_adapter_absolute_path

from hw_plugin.connectors import weights_identity

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request

_SALT, _ADAPTER, _WEIGHTS = _TAGS = [f"lmcache.tag.hw_{tag}" for tag in ("salt", "lora", "weights")]

# Whose prompt the scheduler is looking up. LMCache passes on only its sampling parameters.
looked_up: ContextVar[Any] = ContextVar("looked_up", default=None)


@functools.lru_cache(4096)
def _first_seen(number: int, path: str) -> list[tuple[object, str]]:
    """The state of an adapter's files when this engine first met it, and their digest."""
    return []


def _adapter_tag(adapter: LoRARequest) -> str:
    """By its files' contents, so that servers agree whatever they call it."""
    seen = _first_seen(adapter.lora_int_id, adapter.lora_path)
    try:
        files = sorted(Path(get_adapter_absolute_path(adapter.lora_path)).glob("adapter_*"))
        state = [(file.stat().st_mtime_ns, file.stat().st_size) for file in files]
        if not seen or adapter.load_inplace:
            seen[:] = [(state, weights_identity.of_files(files))]
        if files and seen[0][0] == state:
            return seen[0][1]
    except OSError:
        pass
    # The files have changed, and a worker may hold either version. So this request shares nothing.
    return uuid.uuid4().hex[:16]


@contextmanager
def loading(adapter: LoRARequest) -> Iterator[None]:
    """A server loads an adapter ahead of its first request, and its files may change in between."""
    _adapter_tag(adapter)
    try:
        yield
    except Exception:
        if adapter.load_inplace:  # The workers keep the version that they had.
            _first_seen(adapter.lora_int_id, adapter.lora_path)[:] = [(None, "")]
        raise


def with_salt(options: dict[str, Any] | None, request: Request) -> dict[str, Any] | None:
    """`options` are LMCache's request_configs, which come from the client."""
    kept = {name: value for name, value in (options or {}).items() if name not in _TAGS}
    if request.cache_salt:
        # Hashed, because a tag ends up in a file's name.
        kept[_SALT] = hashlib.sha256(request.cache_salt.encode()).hexdigest()[:32]
    if request.lora_request:
        if "hw_adapter_tag" not in vars(request):
            vars(request)["hw_adapter_tag"] = _adapter_tag(request.lora_request)
        kept[_ADAPTER] = vars(request)["hw_adapter_tag"]
    return kept or None


class TaggedKeys:
    """A mixin for the token database, with which a worker's LMCache engine makes every key."""

    weights_tag: str

    def _make_key_by_hash(
        self, chunk_hash: int, request_configs: dict[str, Any] | None = None
    ) -> object:
        tagged = (request_configs or {}) | {_WEIGHTS: self.weights_tag}
        return super()._make_key_by_hash(chunk_hash, tagged)  # type: ignore[misc]
