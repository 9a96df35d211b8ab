"""Norms and rotary embedding, as providers of vLLM's IR operators. Importing registers them."""

from torch import Tensor
from vllm import ir

from hw_plugin.config import slow_paths
from hw_plugin.native import ops
from hw_plugin.native.library import MAX_DIMS

PROVIDER = "hw_plugin"
IMPLEMENTED = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")


def _can_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if variance_size is None and x.dim() <= MAX_DIMS and (weight is None or weight.dim() == 1):
        return True
    slow_paths.note("An RMS norm of this model has a shape that we lack, and runs on torch.")
    return False


def _can_add_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return _can_norm(x, weight, epsilon, variance_size)


@ir.ops.rms_norm.register_impl(PROVIDER, supports_args=_can_norm)
def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return ops.rms_norm(x, weight, epsilon)


@ir.ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=_can_add_norm)
def fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return ops.add_rms_norm(x, x_residual, weight, epsilon)


@ir.ops.rotary_embedding_query_only.register_impl(PROVIDER)
def rotary_embedding_query_only(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Tensor:
    return ops.rotary(query, positions, head_size, cos_sin_cache, is_neox)


@ir.ops.rotary_embedding.register_impl(PROVIDER)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    return (
        ops.rotary(query, positions, head_size, cos_sin_cache, is_neox),
        ops.rotary(key, positions, head_size, cos_sin_cache, is_neox),
    )
