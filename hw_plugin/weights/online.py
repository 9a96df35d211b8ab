"""How many bits hw_int8 and hw_int4 give each weight. assembly.py rounds them."""

import re

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from hw_plugin.config.model import is_encoder
from hw_plugin.weights.copies import Target

# Set on the layers for which the model has asked how to quantize them.
OFFERED = "hw_plugin_quantizable"


def _table_bits(target: Target, model: nn.Module, may_be_tied: bool) -> int:
    heads = [module.weight for module in model.modules() if isinstance(module, ParallelLMHead)]
    alike = [head for head in heads if head.shape == target.parameter.shape]
    if not alike:
        return 8
    # The head's errors go straight into the logits. Those of the embeddings matter far less.
    return 6 if may_be_tied or any(head is target.parameter for head in alike) else 4


def _depth(target: Target, model: nn.Module) -> tuple[int, int]:
    """Returns the index of the target's block, and the number of blocks over all ranks."""
    found = re.match(r"(.*?)\.(\d+)\.", target.name)
    if not found:
        return 0, 1
    return int(found[2]), len([*model.get_submodule(found[1]).children()])


def bits_for(target: Target, model: nn.Module, usual: int, may_be_tied: bool) -> int | None:
    """Returns the bits to round a weight to, or None to keep it as floats.

    `may_be_tied` says that vLLM will tie the embeddings and the head if they are equal.
    """
    layer = target.layer
    is_table = isinstance(layer, VocabParallelEmbedding)
    if not (is_table or getattr(layer, OFFERED, False)):
        return None
    # These are small, and every token's sum has their errors.
    if target.name.endswith(("position_embeddings.weight", "token_type_embeddings.weight")):
        return None
    # A tower is bound by arithmetic, so fewer bits would cost accuracy and gain no speed.
    towers = getattr(model, "_tower_model_names", ())
    if usual == 8 or any(target.name.startswith(f"{name}.") for name in towers):
        return 8
    if is_table:
        return _table_bits(target, model, may_be_tied)
    # The gate and up projections are half of a model, and for each weight their rounding costs
    # least, except in the last block.
    index, blocks = _depth(target, model)
    if isinstance(layer, QKVParallelLinear) or index == blocks - 1:
        return 5
    # Rounding costs least halfway through a model. Saving there keeps it smaller than Q4_K_M.
    writes_residual = target.name.endswith("w2_weight") or isinstance(layer, RowParallelLinear)
    return 5 if writes_residual and index != blocks // 2 else 4


def is_paired(target: Target, config: ModelConfig) -> bool:
    """Tells whether 64 inputs share a scale, not 32. That saves compute-bound encoders work."""
    return is_encoder(config) and not isinstance(target.layer, VocabParallelEmbedding)
