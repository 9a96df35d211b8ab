"""Runs a multimodal tower on our kernels.

Each operator is lowered as it comes. tower_blocks.py replays the blocks, where the time goes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import vllm.v1.attention.ops.vit_attn_wrappers  # noqa: F401  (defines the operator below)
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.v1.worker.cpu.encoder_runner import EncoderRunner

from hw_plugin.config import slow_paths
from hw_plugin.config.subclassing import extend
from hw_plugin.graph import lowering
from hw_plugin.native import ops
from hw_plugin.native.library import FLOAT_TYPES

aten = torch.ops.aten
_ENCODER_ATTENTION = torch.ops.vllm.torch_sdpa_wrapper

# What costs enough on torch's one thread to be worth a warning.
_HEAVY = {
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution),
    *(aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.einsum),
    aten.scaled_dot_product_attention,
    _ENCODER_ATTENTION,
}


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, starts: Tensor | None = None) -> Tensor:
    """Attends over [batch, tokens, heads, size]. `starts` splits each batch row into sequences."""
    if starts is not None:
        rows = zip(q, k, v, strict=True)
        return torch.stack([ops.packed_attention(*row, starts, starts, scale) for row in rows])
    bounds = torch.arange(len(q) + 1)
    flat = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out = ops.packed_attention(*flat, bounds * q.shape[1], bounds * k.shape[1], scale)
    return out.view(q.shape)


def _encoder_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    enable_gqa: bool = False,
) -> Any:
    if k.shape != v.shape or q.shape[-1] > ops.MAX_HEAD_SIZE:
        return NotImplemented
    return _attend(q, k, v, q.shape[-1] ** -0.5 if scale is None else scale, cu_seqlens)


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    size = q.shape[-1]
    plain = attn_mask is None and not dropout_p and not is_causal and q.dtype in FLOAT_TYPES
    fits = q.dim() == 4 and k.shape == v.shape and len(q) == len(k) and size <= ops.MAX_HEAD_SIZE
    if not (plain and fits):
        return NotImplemented
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return _attend(q, k, v, size**-0.5 if scale is None else scale).transpose(1, 2)


def _conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Any:
    if groups != 1 or dilation[0] != 1 or x.dtype not in FLOAT_TYPES:
        return NotImplemented
    windows = torch.nn.functional.pad(x, (padding[0],) * 2).unfold(-1, weight.shape[-1], stride[0])
    out = lowering.linear(windows.transpose(-3, -2).flatten(-2), weight.flatten(1), bias)
    return out.transpose(-2, -1).contiguous()


_RULES: dict[Any, Callable[..., Any]] = {
    _ENCODER_ATTENTION.default: _encoder_attention,
    aten.conv1d.default: _conv1d,
    aten.scaled_dot_product_attention.default: _sdpa,
}


class OnKernels(TorchDispatchMode):
    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if lowering.all_plain(args, kwargs):
            rule = _RULES.get(func)
            result = rule(*args, **kwargs) if rule else lowering.lower(func, args, kwargs)
            if result is not NotImplemented:
                return result
        if func.overloadpacket in _HEAVY:
            slow_paths.note(f"The multimodal encoder runs {func} on torch, on one thread.")
        return func(*args, **kwargs)


class _TowerOnKernels(nn.Module):
    def embed_multimodal(self, **inputs: object) -> object:
        with OnKernels():
            return super().embed_multimodal(**inputs)  # type: ignore[misc]


class _OneItemAtATime(EncoderRunner):
    """Encodes items one by one, as a tower's padding would make outputs depend on the batch.

    One image has enough rows that batching gains a CPU nothing.
    """

    def execute_mm_encoder(self, mm_kwargs: list[tuple[str, MultiModalKwargsItem]]) -> list[Tensor]:
        encode = super().execute_mm_encoder
        return [encode([item])[0] for item in mm_kwargs]


def prepare_model(model: nn.Module, encoder_runner: EncoderRunner) -> None:
    extend(model, _TowerOnKernels)
    extend(encoder_runner, _OneItemAtATime)
