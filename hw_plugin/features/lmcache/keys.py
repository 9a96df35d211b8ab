"""Adds to LMCache's keys what its own leave out: which weights, adapter and tenant.

The scheduler tags a request with its `cache_salt` and its LoRA adapter. Keys are made in the
workers, which add the tag of the weights that they hold.
"""

import hashlib
from contextvars import ContextVar
from typing import Any

from hw_plugin.config.vllm_types import Request
from hw_plugin.connectors import adapter_identity

_SALT, _ADAPTER, _WEIGHTS = _TAGS = [f"lmcache.tag.hw_{tag}" for tag in ("salt", "lora", "weights")]

# Whose prompt the scheduler is looking up. LMCache passes on only its sampling parameters.
looked_up: ContextVar[Any] = ContextVar("looked_up", default=None)


def with_salt(options: dict[str, Any] | None, request: Request) -> dict[str, Any] | None:
    """Returns the client's LMCache request_configs with our tags for the salt and the adapter."""
    kept = {name: value for name, value in (options or {}).items() if name not in _TAGS}
    if request.cache_salt:
        # Hashed, because a tag ends up in a file's name.
        kept[_SALT] = hashlib.sha256(request.cache_salt.encode()).hexdigest()[:32]
    if request.lora_request:
        if "hw_adapter_tag" not in vars(request):
            vars(request)["hw_adapter_tag"] = adapter_identity.of(request.lora_request)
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
