"""How many bits hw_int8 and hw_int4 give each weight. assembly.py rounds them."""

import re

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from hw_plugin.quantization.copies import Target

# Set on the layers for which the model has asked how to quantize them.
OFFERED = "hw_plugin_quantizable"


def _table_bits(target: Target, model: nn.Module, may_be_tied: bool) -> int:
    heads = [module.weight for module in model.modules() if isinstance(module, ParallelLMHead)]
    alike = [head for head in heads if head.shape == target.parameter.shape]
    if not alike:
        return 8
    # The head's errors go straight into the logits. Those of the embeddings matter far less.
    return 6 if may_be_tied or any(head is target.parameter for head in alike) else 4


def bits_for(
    target: Target, model: nn.Module, usual: int, may_be_tied: bool
) -> list[tuple[int, int]]:
    """Target's `bits`. `may_be_tied` says that vLLM will tie the two tables if they are equal."""
    layer, rows = target.layer, target.parameter.shape[-2]
    is_table = isinstance(layer, VocabParallelEmbedding)
    if not (is_table or getattr(layer, OFFERED, False)):
        return []
    if usual == 8:
        return [(rows, 8)]
    if is_table:
        return [(rows, _table_bits(target, model, may_be_tied))]
    # For each weight, rounding costs most in attention's values and in the MLP's down projection.
    if isinstance(layer, QKVParallelLinear):
        queries, keys, *_ = layer.output_partition_sizes
        return [(queries + keys, 4), (rows - queries - keys, 5)]
    if isinstance(layer, RoutedExperts):
        return [(rows, 5 if target.name.endswith("w2_weight") else 4)]
    mixes_tokens = re.search(r"att(n|ention)|\.out_proj\.", target.name)
    return [(rows, 5 if isinstance(layer, RowParallelLinear) and not mixes_tokens else 4)]
