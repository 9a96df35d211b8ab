"""Which embedding models run in bfloat16 by default."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from hw_plugin.config import isas

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def choose(
    isa: str,
    stored: torch.dtype,
    config: PretrainedConfig,
    asked: str | torch.dtype,
    is_pooling_model: bool,
) -> torch.dtype | None:
    """`stored` is the checkpoint's type. None leaves the choice to vLLM."""
    # Its embeddings are known to bear the rounding. A head's scores, or GPT-2, bear it less well.
    known = config.architectures == ["BertModel"]
    if not (is_pooling_model and known and str(asked).lower() == "auto"):
        return None
    pays = stored == torch.float32 and isa in isas.FAST_BFLOAT16
    return torch.bfloat16 if pays else None
