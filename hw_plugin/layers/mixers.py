"""vLLM's gated delta net, Mamba-2 mixer and short convolution, on our kernels.

Importing this module registers them. It imports vLLM's own, which only a hybrid model needs.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2, Mixer2RMSNormGated
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from hw_plugin.config import releases
from hw_plugin.config.features import refuse
from hw_plugin.layers.recurrent import RecurrentLayer
from hw_plugin.native import ops, recurrent
from hw_plugin.native.described import Activation, Rule
from hw_plugin.native.library import call


def _check_activation(name: str) -> None:
    what = f"a recurrent layer with the activation {name}"
    refuse([(name not in ("silu", "swish"), what, "Choose a model that uses SiLU there")])


@QwenGatedDeltaNetAttention.register_oot
class HwGatedDeltaNet(RecurrentLayer, QwenGatedDeltaNetAttention):
    def prepare_weights(self) -> None:
        super().prepare_weights()
        _check_activation(self.activation)
        self._time_bias, self._rate = self.dt_bias.data.float(), -self.A_log.data.float().exp()

    def forward(self, hidden_states: Tensor) -> Tensor:
        qkvz, ba = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        keys, values = self.key_dim // self.tp_size, self.value_dim // self.tp_size
        if self.gqa_interleaved_layout:
            *parts, z, b, a = self.fix_query_key_value_ordering(qkvz, ba)
            qkv = torch.cat([part.flatten(1) for part in parts], 1)
            b, a = b.contiguous(), a.contiguous()
        else:
            qkv, z = qkvz.split([2 * keys + values, values], 1)
            b, a = ba.chunk(2, 1)
        query, key, value = self.convolve(qkv).split([keys, keys, values], 1)
        out = recurrent.scan(
            Rule.DELTA,
            query.unflatten(1, (-1, self.head_k_dim)),
            key.unflatten(1, (-1, self.head_k_dim)),
            value.unflatten(1, (-1, self.head_v_dim)),
            time=a,
            time_bias=self._time_bias,
            rate=self._rate,
            extra=b,
            state=self.kv_cache[1],
            sequences=self.sequences(),
            beta_scale=float(getattr(self, "beta_scale", 1)),
        )
        return self.out_proj(self.norm(out, z.view(out.shape)).to(z.dtype).flatten(1))[0]


@OlmoHybridGatedDeltaNetAttention.register_oot
class HwOlmoDeltaNet(HwGatedDeltaNet, OlmoHybridGatedDeltaNetAttention):
    """Olmo Hybrid's layer, which differs from Qwen's only in how it is built."""


@RMSNormGated.register_oot
class HwRMSNormGated(RMSNormGated):
    def forward_oot(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        if z is None or self.group_size or not self.norm_before_gate:
            return self.forward_native(x, z)
        function = Activation.SIGMOID if self.activation == "sigmoid" else Activation.SILU
        return ops.activation(z, function, ops.rms_norm(x, self.weight, self.eps))


@MambaMixer2.register_oot
class HwMamba2(RecurrentLayer, MambaMixer2):
    def prepare_weights(self) -> None:
        super().prepare_weights()
        _check_activation(self.activation)
        self._time_bias, self._skip = self.dt_bias.data.float(), self.D.data.float()

    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        gate, projected = releases.mamba2_projections(self, hidden_states)
        if mup_vector is not None:
            projected = (projected * mup_vector).to(gate.dtype)
            gate = projected[:, : gate.shape[1]]
        sizes = [self.tped_conv_size, self.tped_dt_size]
        xbc, time = projected[:, -sum(sizes) :].split(sizes, 1)
        x, b, c = self.split_hidden_states_B_C_fn(self.convolve(xbc))
        out = recurrent.scan(
            Rule.MAMBA2,
            c.unflatten(1, (-1, self.ssm_state_size)),
            b.unflatten(1, (-1, self.ssm_state_size)),
            x.unflatten(1, (-1, self.head_dim)),
            time=time,
            time_bias=self._time_bias,
            rate=self.A.data,
            extra=self._skip,
            state=self.kv_cache[1],
            sequences=self.sequences(),
        )
        return self.out_proj(self.norm(out.flatten(1), gate).to(gate.dtype))[0]


@Mixer2RMSNormGated.register_oot
class HwMixer2RMSNormGated(Mixer2RMSNormGated):
    def forward_oot(self, x: Tensor, gate: Tensor) -> Tensor:
        if not self.use_rms_norm:
            return ops.activation(gate, Activation.SILU, x)
        if self.n_groups % self.tp_size:  # A group is split between ranks.
            return self.forward_native(x, gate)
        gated = torch.empty_like(x)
        call("activation", gated, gate, x, Activation.SILU)
        if self.n_groups == self.tp_size:
            return ops.rms_norm(gated, self.weight, self.variance_epsilon, gate.dtype)
        groups = gated.unflatten(1, (-1, self.group_size))
        return ops.rms_norm(groups, None, self.variance_epsilon).flatten(1) * self.weight


@ShortConv.register_oot
class HwShortConv(RecurrentLayer, ShortConv):
    @property
    def conv1d(self) -> Any:
        return self.conv

    def forward(self, hidden_states: Tensor, output: Tensor) -> None:
        b, c, x = self.in_proj(hidden_states)[0].chunk(3, 1)
        mixed = c * self.convolve(b * x, silu=False)
        output.copy_(self.out_proj(mixed.to(x.dtype))[0])
