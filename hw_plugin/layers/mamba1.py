"""The Mamba-1 mixer, as Jamba has it. Its channels are divided among tensor-parallel ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from hw_plugin.config.model import dtype_of
from hw_plugin.layers.recurrent import RecurrentLayer
from hw_plugin.native import ops, recurrent
from hw_plugin.native.described import Activation, Rule


def state_shapes(config: VllmConfig) -> tuple[tuple[int, ...], ...]:
    hf = config.model_config.hf_config
    channels = hf.mamba_expand * hf.hidden_size // config.parallel_config.tensor_parallel_size
    inputs = hf.mamba_d_conv - 1, channels
    return inputs[::-1] if is_conv_state_dim_first() else inputs, (1, channels, hf.mamba_d_state)


def state_types(config: VllmConfig) -> tuple[torch.dtype, ...]:
    return dtype_of(config.model_config), torch.float32


def _by_channel(*shape: int) -> nn.Parameter:
    parameter = nn.Parameter(torch.zeros(shape, dtype=torch.float32), requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": sharded_weight_loader(0)})
    return parameter


class Mamba1(RecurrentLayer, nn.Module):
    def __init__(self, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        hf, self.prefix = config.model_config.hf_config, prefix
        self._shapes, self._types = state_shapes(config), state_types(config)
        channels, (_, own, size) = hf.mamba_expand * hf.hidden_size, self._shapes[1]
        self._sizes = [hf.mamba_dt_rank, size, size]
        large: dict[str, Any] = {"bias": hf.mamba_proj_bias, "quant_config": config.quant_config}
        self.in_proj = MergedColumnParallelLinear(
            hf.hidden_size, [channels] * 2, prefix=f"{prefix}.in_proj", **large
        )
        self.out_proj = RowParallelLinear(
            channels, hf.hidden_size, prefix=f"{prefix}.out_proj", **large
        )
        self.conv1d = ColumnParallelLinear(hf.mamba_d_conv, channels, hf.mamba_conv_bias)
        self.conv1d.weight.data = self.conv1d.weight.data.unsqueeze(1)
        # These two are small, and their errors would go through an exponential: never quantized.
        self.x_proj = RowParallelLinear(channels, sum(self._sizes), bias=False)
        self.dt_proj = ColumnParallelLinear(hf.mamba_dt_rank, channels, skip_bias_add=True)
        self.dt_layernorm, self.b_layernorm, self.c_layernorm = (
            RMSNorm(width, hf.rms_norm_eps) for width in self._sizes
        )
        self.A_log, self.D = _by_channel(own, size), _by_channel(own)
        config.compilation_config.static_forward_context[prefix] = self

    @property
    def mamba_type(self) -> MambaAttentionBackendEnum:
        return MambaAttentionBackendEnum.CUSTOM

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return self._shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self._types

    def prepare_weights(self) -> None:
        super().prepare_weights()
        self._time_bias = self.dt_proj.bias.data.float()
        self._rate = -self.A_log.data.T.contiguous().exp()

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, gate = self.in_proj(hidden_states)[0].chunk(2, 1)
        x = self.convolve(x)
        time, b, c = self.x_proj(x.to(gate.dtype))[0].split(self._sizes, 1)
        out = recurrent.scan(
            Rule.MAMBA1,
            self.c_layernorm(c).unsqueeze(1),
            self.b_layernorm(b).unsqueeze(1),
            x.unsqueeze(1),
            time=self.dt_proj(self.dt_layernorm(time))[0],
            time_bias=self._time_bias,
            rate=self._rate,
            extra=self.D.data,
            state=self.kv_cache[1],
            sequences=self.sequences(),
        )
        return self.out_proj(ops.activation(gate, Activation.SILU, out.squeeze(1)))[0]
