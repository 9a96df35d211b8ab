"""DeepSeek's sparse attention: an indexer chooses the keys that each token's latent attention sees.

The indexer keeps a small key of its own for each token, in a cache beside the latent one. On a GPU
those keys and the queries are rounded to FP8. Here they keep the model's type, as in transformers.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache, Indexer

from hw_plugin.config.features import refuse
from hw_plugin.config.subclassing import extend
from hw_plugin.layers.attention import HwAttentionBackend, HwAttentionMetadata
from hw_plugin.layers.latent_attention import chosen_keys
from hw_plugin.native import ops


class _KeyCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> Any:
        return HwAttentionBackend


class _Indexer(Indexer):
    wk: nn.Module
    weights_proj: nn.Module

    def process_weights_after_loading(self) -> None:
        """Does nothing, since `wk` and `weights_proj` are packed and multiplied apart."""

    def forward(self, hidden_states: Tensor, qr: Tensor, positions: Tensor, rotary_emb: Any) -> Any:
        by_layer = cast(dict[str, HwAttentionMetadata], get_forward_context().attn_metadata)
        *batch, slots = by_layer[self.k_cache.prefix].tensors()[:4]
        norm, cache = self.k_norm, self.k_cache.kv_cache.unsqueeze(1)
        key = ops.layer_norm(self.wk(hidden_states)[0], norm.weight, norm.bias, norm.eps)
        rope = positions, self.head_dim, rotary_emb.cos_sin_cache, rotary_emb.is_neox_style
        # The kernel stores a key and then a value, so it is given the two halves.
        first, second = ops.rotary(key, *rope).unsqueeze(1).chunk(2, -1)
        ops.write_kv(cache, first, second, slots)
        query = ops.rotary(self.wq_b(qr)[0], *rope).unflatten(1, (self.n_head, -1))
        # The model also scales the scores by positive constants, which change no choice.
        weights = self.weights_proj(hidden_states)[0]
        chosen_keys.set(ops.choose_keys(self.topk_tokens, query, weights, cache, *batch))


def prepare_model(model: nn.Module, dtype: torch.dtype) -> None:
    """Puts the indexers on our kernels. Call it before the KV cache is planned."""
    first = next(module for module in model.modules() if isinstance(module, MLAAttention))
    what = "a pipeline stage whose first layer takes its choice of keys from the stage before"
    refuse([(first.indexer is None, what, "Move the boundary with VLLM_PP_LAYER_PARTITION")])
    for indexer in [module for module in model.modules() if isinstance(module, Indexer)]:
        extend(indexer, _Indexer)
        del indexer.wk_weights_proj  # It holds the memory of the two that it joins.
        cache = extend(indexer.k_cache, _KeyCache)
        cache.head_dim, cache.dtype = indexer.head_dim, dtype
