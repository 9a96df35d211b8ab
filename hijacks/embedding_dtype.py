from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig

hijack = Hijack(
    "embedding_dtype",
    summary="Runs a float32 BERT embedder in bfloat16 where the processor multiplies that fastest.",
    reason="Under `--dtype auto`, vLLM gives a pooling model float16, whichever type the platform "
    "prefers. With AVX-512 BF16 that halves the rate of its matrix products.",
    retire_when="vLLM asks the platform which type a pooling model should have.",
)


@hijack.around(_clients.DTYPE, signature=_clients.DTYPE_SIGNATURE)
def get_dtype(
    proceed: Proceed,
    *,
    model_id: str,
    config: PretrainedConfig,
    dtype: str | torch.dtype,
    is_pooling_model: bool,
    revision: str | None,
    config_format: str,
) -> object:
    from hw_plugin.config import embedding_dtype
    from hw_plugin.native import library

    stored = _clients.stored_dtype(model_id, config, revision, config_format)
    chosen = embedding_dtype.choose(library.chosen_isa(), stored, config, dtype, is_pooling_model)
    return proceed(dtype=chosen or dtype)
