"""The attention backend: over a paged cache that is stored as declared, or with no cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_interface import KVCacheLayout

from hw_plugin.config.features import refuse
from hw_plugin.config.model import TRAILER_BYTES
from hw_plugin.config.vllm_types import AttentionSpec, CommonAttentionMetadata, VllmConfig
from hw_plugin.native import ops
from hw_plugin.native.library import FLOAT_TYPES


@dataclass
class HwAttentionMetadata:
    """A step's attention inputs. They are all tensors, because a graph would freeze a number."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    # How many keys each token sees, in a model whose image tokens all see one another.
    visible: Tensor | None = None

    def tensors(self) -> tuple[Tensor, ...]:
        part = parts[id(self)] if (parts := _parts.get()) else self
        always = part.query_start_loc, part.seq_lens, part.block_table, part.slot_mapping
        return always if part.visible is None else (*always, part.visible)


_parts: ContextVar[dict[int, HwAttentionMetadata] | None] = ContextVar("parts", default=None)


@contextmanager
def narrowed(parts: dict[int, HwAttentionMetadata]) -> Iterator[None]:
    """Makes each metadata object act as its entry in `parts`, keyed by id, on this thread only."""
    token = _parts.set(parts)
    try:
        yield
    finally:
        _parts.reset(token)


def _visible_keys(batch: CommonAttentionMetadata) -> Tensor:
    """Returns how many keys each token sees: up to itself, or to the end of its image.

    vLLM never splits such an image across steps.
    """
    starts, lengths = batch.query_start_loc.numpy(), batch.seq_lens.numpy()
    visible = np.repeat(lengths - starts[1:], np.diff(starts)) + np.arange(1, starts[-1] + 1)
    for request, images in (batch.mm_req_doc_ranges or {}).items():
        own = visible[starts[request] : starts[request + 1]]
        for first, last in images:
            own[(own > first) & (own <= last)] = min(last + 1, lengths[request])
    return torch.from_numpy(visible)


class HwAttentionMetadataBuilder(AttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> HwAttentionMetadata:
        batch = common_attn_metadata
        # A dummy run has no encoder output to attend to, and gets one key of the null block.
        lengths = batch.seq_lens if batch.causal else batch.seq_lens.clamp(min=1)
        tensors = batch.query_start_loc, lengths, batch.block_table_tensor, batch.slot_mapping
        # New views, because a graph tells its inputs apart by identity, and two groups of layers
        # that share a tensor in a dummy run may not share it in a real one.
        metadata = HwAttentionMetadata(*(tensor.detach() for tensor in tensors))
        if self.vllm_config.model_config.is_mm_prefix_lm:
            metadata.visible = _visible_keys(batch)
        return metadata


class HwAttentionImpl(AttentionImpl):
    # An encoder with relative positions sets this. It is given the queries and the keys.
    relative_bias: Callable[[Tensor, Tensor], ops.RelativeBias] | None = None

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unknown: object,
    ) -> None:
        self.attn_type, self.is_causal = attn_type, attn_type == AttentionType.DECODER
        if attn_type == AttentionType.ENCODER_ONLY:
            extras = {"ALiBi": alibi_slopes, "a soft cap": logits_soft_cap or None, "sinks": sinks}
            unknown |= {f"{name} in an encoder": value for name, value in extras.items()}
        options = ", ".join(name for name, value in unknown.items() if value is not None)
        refuse([(options, f"attention with {options}", "Choose a model with standard attention")])
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.sliding_window = sliding_window
        self.soft_cap = logits_soft_cap
        self.slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )
        self.sinks = sinks
        self.owns_cache = kv_sharing_target_layer_name is None

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: HwAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # A profiling run, before there is a cache.
            return output.zero_()
        starts, lengths, block_table, slots, *visible = attn_metadata.tensors()
        if self.relative_bias:
            bias = self.relative_bias(query, key)
            return ops.relative_attention(output, (query, key, value), starts, self.scale, bias)
        if self.attn_type == AttentionType.ENCODER_ONLY:
            return ops.packed_attention(
                query, key, value, starts, starts, self.scale, self.sliding_window, output
            )
        # Cross-attention is given keys only in a request's first step.
        if self.owns_cache and key is not None:
            ops.write_kv(kv_cache, key, value, slots)
        ops.attention(
            output,
            query,
            kv_cache,
            starts,
            lengths,
            block_table,
            scale=self.scale,
            window=self.sliding_window,
            soft_cap=self.soft_cap,
            slopes=self.slopes,
            sinks=self.sinks,
            causal=self.is_causal,
            visible=visible[0] if visible and getattr(layer, "use_mm_prefix", True) else None,
        )
        return output


@register_backend(AttentionBackendEnum.CUSTOM)
class HwAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_TYPES)

    @staticmethod
    def get_name() -> str:
        return AttentionBackendEnum.CUSTOM.name

    @staticmethod
    def get_impl_cls() -> type[HwAttentionImpl]:
        return HwAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[HwAttentionMetadataBuilder]:
        return HwAttentionMetadataBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.dtype.itemsize > 1:
            return spec
        width = spec.head_size + spec.head_size_v + TRAILER_BYTES
        return replace(spec, dtype=torch.uint8, state_content_bytes=width)

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        # Any size works. At 32, one head's part of a block is a page or more to stream through.
        return 32

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


# A model whose values are narrower than its keys names this backend itself.
@register_backend(AttentionBackendEnum.TRITON_ATTN_DIFFKV)
class HwUnequalWidthsBackend(HwAttentionBackend):
    @classmethod
    def set_head_size_v(cls, size: int) -> None:
        """Does nothing, since the kernels take both widths from their tensors."""
