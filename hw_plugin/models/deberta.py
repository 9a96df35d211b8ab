"""DeBERTa v2 and v3: BERT with disentangled attention.

There is an embedding for each range of distances. A score is the query times the key, plus the
query times that embedding as a key, plus the key times that embedding as a query. The embeddings
are projected once, when the weights load.
"""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import get_act_fn
from vllm.model_executor.layers.linear import ReplicatedLinear

from hw_plugin.config.features import refuse
from hw_plugin.layers.linear import pack_stack
from hw_plugin.models import encoder
from hw_plugin.native import ops
from hw_plugin.native.formats import Packed


class _Convolution(nn.Module):
    """The convolution over neighbouring tokens beside the first layer of the largest v2 models."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.conv = ReplicatedLinear(3 * config.hidden_size, config.hidden_size, return_bias=False)
        self.activation = get_act_fn(getattr(config, "conv_act", "tanh"))
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: Tensor, positions: Tensor, first_layer: Tensor) -> Tensor:
        # The texts lie end to end, and none may see its neighbour.
        continues, zeros = (positions > 0).to(x.dtype)[:, None], x.new_zeros(1, x.shape[1])
        before = torch.cat([zeros, x])[:-1] * continues
        after = torch.cat([x * continues, zeros])[1:]
        mixed = self.activation(self.conv(torch.cat([before, x, after], 1)))
        return self.LayerNorm(first_layer + mixed)


def _bias(
    buckets: Tensor, columns: int, tables: list[Packed], *vectors: Tensor
) -> ops.RelativeBias:
    scores = [x.new_empty((*x.shape[:2], columns), dtype=torch.float32) for x in vectors]
    for out, x, table in zip(scores, vectors, tables, strict=True):
        ops.linear_by_head(out, x, table)
    return ops.RelativeBias(buckets, *scores)


def _check(config: Any) -> None:
    def differs(name: str, *allowed: object) -> tuple[bool, str, str]:
        value = getattr(config, name, allowed[0])
        return value not in allowed, f"DeBERTa with {name} = {value}", "Choose a DeBERTa-v3 model"

    width = config.hidden_size
    rules = [
        differs("embedding_size", width),
        differs("attention_head_size", width // config.num_attention_heads),
        differs("conv_kernel_size", 0, 3),
        differs("conv_groups", 1),
    ]
    if config.relative_attention:
        config.share_att_key = getattr(config, "share_att_key", False)
        rules += (
            differs("share_att_key", True),
            differs("pos_att_type", ["p2c", "c2p"], ["c2p", "p2c"]),
        )
    refuse(rules)


class _Encoder(encoder.Encoder):
    renames: ClassVar = {r"^deberta\.": "", r"(query|key|value)_proj": r"\1"}

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        _check(config := vllm_config.model_config.hf_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        parts: Any = self.encoder
        reach, buckets = config.max_relative_positions, getattr(config, "position_buckets", -1)
        self._reach = reach if reach > 0 else config.max_position_embeddings
        self._buckets = max(buckets, 0)
        if config.relative_attention:
            parts.rel_embeddings = nn.Embedding(
                2 * (self._buckets or self._reach), config.hidden_size
            )
        if "layer_norm" in getattr(config, "norm_rel_ebd", "").lower():
            parts.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        parts.conv = _Convolution(config) if getattr(config, "conv_kernel_size", 0) else None
        for kernel in self.attention_kernels():
            kernel.scale /= (1 + len(config.pos_att_type or ())) ** 0.5

    def _columns(self, count: int) -> Tensor:
        """Returns, for each distance, the index of its embedding among `count`."""
        # The query's place less the key's.
        distances = torch.arange(self._reach, -self._reach - 1, -1)
        if self._buckets:
            distances = make_log_bucket_position(distances, self._buckets, self._reach)
        return (distances + count // 2).clamp(0, count - 1).int()

    @torch.inference_mode()
    def derive_from_weights(self) -> None:
        parts: Any = self.encoder
        if not self.config.relative_attention:
            return
        rows = getattr(parts, "LayerNorm", nn.Identity())(parts.rel_embeddings.weight.data)
        buckets = self._columns(len(rows))
        for layer, kernel in zip(parts.layer, self.attention_kernels(), strict=True):
            projected = layer.attention.self.qkv_proj(rows)[0] * kernel.scale
            queries, keys, _ = projected.view(len(rows), 3, kernel.num_heads, -1).permute(
                1, 2, 0, 3
            )
            tables = [pack_stack(each.contiguous(), halve=False) for each in (keys, queries)]
            kernel.relative_bias = partial(_bias, buckets, len(rows), tables)

    def forward(self, input_ids: Tensor, positions: Tensor, token_type_ids: Tensor) -> Tensor:  # type: ignore[override]
        parts: Any = self.encoder
        hidden = embedded = self.embeddings(input_ids, positions, token_type_ids)
        for number, layer in enumerate(parts.layer):
            hidden = layer(hidden)
            if number == 0 and parts.conv:
                hidden = parts.conv(embedded, positions, hidden)
        return hidden

    def load_weights(self, weights: encoder.Weights) -> set[str]:
        # Some checkpoints keep a table of positions that they do not use.
        unused = () if self.config.position_biased_input else ("embeddings.position_embeddings",)
        return super().load_weights(
            (name, weight.mT.flatten(1) if weight.dim() == 3 else weight)
            for name, weight in weights
            if not name.startswith(unused)
        )


class Embedder(encoder.Embedder):
    encoder_class = _Encoder


class SequenceClassifier(encoder.SequenceClassifier):
    encoder_class = _Encoder
    head_renames: ClassVar = {r"^pooler\.dense": "head.0", "^classifier": "head.2"}

    def activation(self) -> str:
        return self.config.pooler_hidden_act


class TokenClassifier(encoder.TokenClassifier):
    encoder_class = _Encoder
