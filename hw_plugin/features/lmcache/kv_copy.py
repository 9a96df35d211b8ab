"""LMCache's "GPU" connectors, which copy straight between its buffers and our paged cache.

LMCache checks nothing that it reads back. So each row of a buffer is a little wider than a token's
keys or values, and the spare bytes of the last row hold a checksum of all before them.
"""

from collections.abc import Generator, Sequence
from typing import Any

import torch
from blake3 import blake3
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.gpu_connector.gpu_connectors import (
    GPUConnectorInterface,
    VLLMPagedMemLayerwiseGPUConnector,
)
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.v1.memory_management import MemoryFormat, MemoryObj
from torch import Tensor

from hw_plugin.config.model import TRAILER_BYTES
from hw_plugin.features.lmcache import check
from hw_plugin.native import ops

_CHECKSUM_BYTES = 8


def make_room(metadata: LMCacheMetadata, eight_bits: bool = False) -> None:
    """Widens `kv_shape`, once, for scales and a checksum. LMCache only sizes its buffers by it."""
    if "hw_heads" in vars(metadata):
        return
    *outer, heads, size = metadata.kv_shape
    if eight_bits:  # Half of the scales go in the key, and half in the value.
        size, metadata.kv_dtype = size + TRAILER_BYTES // 2, torch.uint8
    vars(metadata)["hw_heads"] = heads, size
    metadata.kv_shape = (*outer, 1, heads * size + _CHECKSUM_BYTES // metadata.kv_dtype.itemsize)


def _checksums(tensor: Tensor) -> tuple[memoryview, bytes]:
    """Returns the checksum that the buffer holds, and the one computed from its contents."""
    data = tensor.view(-1).view(torch.uint8).numpy().data
    return data[-_CHECKSUM_BYTES:], blake3(data[:-_CHECKSUM_BYTES]).digest(_CHECKSUM_BYTES)


class _Copier:
    def __init__(self, metadata: LMCacheMetadata, layout: str) -> None:
        self.num_layers, *_, self._row = metadata.kv_shape
        self._heads, self._size = vars(metadata)["hw_heads"]
        self._dtype, self._layout = metadata.kv_dtype, layout
        # The slots that every layer has been written to, until someone empties the list.
        self.restored: list[Tensor] = []
        self.has_met_damage = False

    def _by_head(self, cache: Tensor) -> Tensor:
        """Views the cache, in either layout, as [blocks, heads, tokens, 2 * head size]."""
        if cache.shape[1] != cache.shape[2]:
            return cache if cache.shape[1] == self._heads else cache.transpose(1, 2)
        in_memory_order = cache.stride(1) >= cache.stride(2)
        return cache if in_memory_order == (self._layout == "HND") else cache.transpose(1, 2)

    def layers(self, caches: Sequence[Tensor]) -> list[Tensor]:
        layers = [self._by_head(cache) for cache in caches if cache.dim() == 4]
        kinds = [(layer.shape[1], layer.shape[3], layer.dtype) for layer in layers]
        if kinds != [(self._heads, 2 * self._size, self._dtype)] * self.num_layers:
            raise ValueError(
                f"LMCache's kv_shape is {self.num_layers} layers of {self._heads} heads of "
                f"{self._size}, and this KV cache on cpu is not. Run this model without LMCache."
            )
        return layers

    def _tensor(self, buffer: MemoryObj, tokens: int, memory_format: MemoryFormat) -> Tensor:
        tensor, shape = buffer.tensor, self.get_shape(tokens)
        if buffer.metadata.fmt != memory_format or tensor.shape != shape:
            found = f"{buffer.metadata.fmt.name} {[*tensor.shape]}"
            raise ValueError(f"An LMCache buffer is {found}, not {memory_format.name} {[*shape]}")
        return tensor

    def get_shape(self, num_tokens: int) -> torch.Size:
        raise NotImplementedError

    def _values(self, tensor: Tensor) -> Tensor:
        return tensor[..., : self._heads * self._size]

    def _seal(self, tensor: Tensor) -> None:
        tensor[..., self._heads * self._size :] = 0  # It held another request's bytes.
        held, right = _checksums(tensor)
        held[:] = right

    def _is_intact(self, tensor: Tensor) -> bool:
        held, right = _checksums(tensor)
        self.has_met_damage |= held != right
        return held == right


def _unfilled(start: int, end: int, step: dict[str, Any]) -> int:
    """Returns how many of a chunk's tokens to skip: vLLM has them, and others may read them."""
    return min(end - start, max(0, step.get("vllm_cached_tokens", 0) - start))


class HwPagedConnector(_Copier, GPUConnectorInterface):
    """Copies KV between our paged cache and buffers that each hold one chunk of every layer."""

    def get_shape(self, num_tokens: int) -> torch.Size:
        return torch.Size([2, self.num_layers, num_tokens, self._row])

    def batched_to_gpu(
        self,
        memory_objs: Sequence[MemoryObj],
        starts: Sequence[int],
        ends: Sequence[int],
        **step: Any,
    ) -> None:
        layers = self.layers(step["kvcaches"])
        for buffer, start, end in zip(memory_objs, starts, ends, strict=True):
            chunk = self._tensor(buffer, end - start, MemoryFormat.KV_2LTD)
            skipped = _unfilled(start, end, step)
            slots = step["slot_mapping"][start + skipped : end]
            if self._is_intact(chunk):
                ops.copy_kv(layers, self._values(chunk)[:, :, skipped:], slots, into_cache=True)
                self.restored.append(slots)

    def batched_from_gpu(
        self,
        memory_objs: Sequence[MemoryObj],
        starts: Sequence[int],
        ends: Sequence[int],
        **step: Any,
    ) -> None:
        layers = self.layers(step["kvcaches"])
        for buffer, start, end in zip(memory_objs, starts, ends, strict=True):
            chunk = self._tensor(buffer, end - start, MemoryFormat.KV_2LTD)
            slots = step["slot_mapping"][start:end]
            ops.copy_kv(layers, self._values(chunk), slots, into_cache=False)
            self._seal(chunk)

    def to_gpu(self, memory_obj: MemoryObj, start: int, end: int, **step: Any) -> None:
        self.batched_to_gpu([memory_obj], [start], [end], **step)

    def from_gpu(self, memory_obj: MemoryObj, start: int, end: int, **step: Any) -> None:
        self.batched_from_gpu([memory_obj], [start], [end], **step)


# LMCache asserts that a layerwise connector derives from one of its own.
class HwLayerwiseConnector(_Copier, VLLMPagedMemLayerwiseGPUConnector):
    """Copies KV in buffers of one chunk of one layer, yielding where LMCache's engine expects."""

    def get_shape(self, num_tokens: int) -> torch.Size:
        return torch.Size([num_tokens, 2, self._row])

    def _copy(self, layer: Tensor, chunk: Tensor, slots: Tensor, into_cache: bool) -> None:
        rows = self._values(chunk)[len(chunk) - len(slots) :]
        ops.copy_kv([layer], rows.transpose(0, 1)[:, None], slots, into_cache)

    def batched_to_gpu(
        self, starts: Sequence[int], ends: Sequence[int], **step: Any
    ) -> Generator[None, Any, None]:
        spans = list(zip(starts, ends, strict=True))
        slots = [step["slot_mapping"][s + _unfilled(s, e, step) : e] for s, e in spans]
        for layer in self.layers(step["kvcaches"]):
            buffers = yield
            for n, (buffer, (start, end)) in enumerate(zip(buffers, spans, strict=True)):
                chunk = self._tensor(buffer, end - start, MemoryFormat.KV_T2D)
                if self._is_intact(chunk):
                    self._copy(layer, chunk, slots[n], into_cache=True)
                else:
                    slots[n] = slots[n][:0]
        self.restored += slots
        yield
        yield

    def batched_from_gpu(
        self,
        memory_objs: Sequence[MemoryObj],
        starts: Sequence[int],
        ends: Sequence[int],
        **step: Any,
    ) -> Generator[None, None, None]:
        for layer, buffers in zip(self.layers(step["kvcaches"]), memory_objs, strict=True):
            for buffer, start, end in zip(buffers, starts, ends, strict=True):
                chunk = self._tensor(buffer, end - start, MemoryFormat.KV_T2D)
                self._copy(layer, chunk, step["slot_mapping"][start:end], into_cache=False)
                self._seal(chunk)
            yield
        yield


def create(
    config: LMCacheEngineConfig, metadata: LMCacheMetadata, layout_hints: dict[str, str] | None
) -> _Copier:
    layout = (layout_hints or {}).get("kv_layout", "HND")
    check(config, metadata.use_mla, layout)
    make_room(metadata)
    return (HwLayerwiseConnector if config.use_layerwise else HwPagedConnector)(metadata, layout)
