"""Multi-head latent attention (MLA), on a cache that is never expanded.

A token's cache holds one latent vector and a rotary key, which all heads share. The projection that
would expand the latent into each head's key is applied to the queries instead, and the one that
would give its value is applied to the result. That leaves attention with a single KV head.

Prompts go the same way. Expanding the keys would take less arithmetic on a long prompt, but would
round differently from decoding, and an answer would then depend on chunking and preemption.
"""

from contextvars import ContextVar
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from hw_plugin.config.subclassing import extend
from hw_plugin.layers.attention import HwAttentionBackend, HwAttentionMetadata
from hw_plugin.layers.linear import PackedWeight, pack_stack
from hw_plugin.native import ops

# The latest indexer's choice of keys, which the layers without an indexer use too. Each half of an
# overlapped batch has a thread, and so a value, of its own.
chosen_keys: ContextVar[Tensor] = ContextVar("chosen_keys")


def _never_called(*args: object, **kwargs: object) -> NoReturn:
    raise AssertionError("_Absorbed.forward stands in for all of vLLM's ways through this layer")


class HwLatentImpl(MLAAttentionImpl):
    """A placeholder: vLLM needs an implementation, and a prefill backend, to build the layer."""

    forward_mqa = _never_called

    def __init__(self, **options: Any) -> None:
        self.num_heads, self.head_size = options["num_heads"], options["head_size"]
        self.scale, self.kv_cache_dtype = options["scale"], options["kv_cache_dtype"]


class HwSparseImpl(HwLatentImpl):
    is_sparse = True

    def record_logical_topk_ready(self) -> None:
        """Does nothing, since the indexer has finished by the time that it returns."""


class HwLatentPrefillBackend(MLAPrefillBackend):
    run_prefill_new_tokens = run_prefill_context_chunk = _never_called

    @staticmethod
    def get_name() -> str:
        return HwAttentionBackend.get_name()


class HwLatentBackend(HwAttentionBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return HwLatentImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True


class HwSparseBackend(HwLatentBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return HwSparseImpl

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class _Absorbed(MLAAttention):
    def pack_projections(self, halve: bool) -> None:
        """Packs W_UK_T and W_UV in place of vLLM's copies, so that each weight is held once."""
        for name in ("W_UK_T", "W_UV"):
            weight = self._parameters[name]
            assert weight is not None
            packed = PackedWeight(weight, pack_stack(weight.data.mT, halve))
            self._parameters[name] = cast(nn.Parameter, packed)
            weight.data = weight.new_empty(0)
        self.kv_b_proj._parameters.clear()
        self.absorbed = [cast(PackedWeight, weight) for weight in (self.W_UK_T, self.W_UV)]

    def forward(self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, *_: Any, **__: Any) -> Tensor:
        by_layer = cast(dict[str, HwAttentionMetadata], get_forward_context().attn_metadata)
        starts, lengths, block_table, slots = by_layer[self.layer_name].tensors()[:4]
        cache, rank = self.kv_cache.unsqueeze(1), self.kv_lora_rank
        halves = kv_c_normed.unsqueeze(1), k_pe
        # In 8 bits the rotary part stands as the key, because only a key can have outliers.
        key, value = halves[::-1] if cache.dtype == torch.uint8 else halves
        ops.write_kv(cache, key, value, slots)
        into, out_of = self.absorbed
        query = q.new_empty((*q.shape[:2], self.head_size))
        ops.linear_by_head(query[..., :rank], q[..., : self.qk_nope_head_dim], into.packed)
        query[..., rank:].copy_(q[..., self.qk_nope_head_dim :])
        latent = q.new_empty((*q.shape[:2], rank))
        batch = starts, lengths, block_table
        chosen, window = chosen_keys.get() if self.use_sparse else None, self.sliding_window
        ops.attention(latent, query, cache, *batch, scale=self.scale, window=window, chosen=chosen)
        out = q.new_empty((*q.shape[:2], self.v_head_dim))
        ops.linear_by_head(out, latent, out_of.packed)
        return out.flatten(1)


def prepare_model(model: nn.Module, halve: bool) -> None:
    """Puts the MLA layers on our kernels. Call it after loading, and before pack_model."""
    for module in model.modules():
        if isinstance(module, MLAAttention):
            extend(module, _Absorbed).pack_projections(halve)
