"""Which LoRA adapter a request has, for the keys of KV that outlives this engine."""

import functools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hw_plugin.config.vllm_types import LoRARequest
from hw_plugin.connectors import weights_identity


@functools.lru_cache(4096)
def _first_seen(number: int, path: str) -> list[tuple[object, str]]:
    """Returns the cached list that records an adapter's files and digest as first seen."""
    return []


def of(adapter: LoRARequest) -> str:
    """Returns a digest of the adapter's files, so that servers agree whatever they call it."""
    from vllm.lora.utils import get_adapter_absolute_path

    seen = _first_seen(adapter.lora_int_id, adapter.lora_path)
    try:
        files = sorted(Path(get_adapter_absolute_path(adapter.lora_path)).glob("adapter_*"))
        state = [(file.stat().st_mtime_ns, file.stat().st_size) for file in files]
        if not seen or adapter.load_inplace:
            seen[:] = [(state, weights_identity.of_files(files))]
        if files and seen[0][0] == state:
            # The flag says how the same files are laid over a mixture's experts.
            return seen[0][1] + "3d" * adapter.is_3d_lora_weight
    except OSError:
        pass
    # The files have changed, and a worker may hold either version. So this request shares nothing.
    return uuid.uuid4().hex[:16]


@contextmanager
def loading(adapter: LoRARequest) -> Iterator[None]:
    """Records an adapter's identity as it loads, since its files may change before first use."""
    of(adapter)
    try:
        yield
    except Exception:
        if adapter.load_inplace:  # The workers keep the version that they had.
            _first_seen(adapter.lora_int_id, adapter.lora_path)[:] = [(None, "")]
        raise
