"""Which embedding models run in bfloat16 by default."""

from typing import Any

import torch
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

from hw_plugin.native import library


def choose(
    model: str, config: Any, asked: Any, *, is_pooling_model: bool, **source: Any
) -> torch.dtype | None:
    """None leaves the choice to vLLM."""
    # Its embeddings are known to bear the rounding. A head's scores, or GPT-2, bear it less well.
    known = config.architectures == ["BertModel"]
    if not (is_pooling_model and known and str(asked).lower() == "auto"):
        return None
    stored = ModelArchConfigConvertorBase.get_torch_dtype(config, model, **source)
    pays = stored == torch.float32 and library.chosen_isa() == "avx512_bf16"
    return torch.bfloat16 if pays else None
