"""Jamba: Llama's blocks without rotary embedding, in most of which Mamba-1 replaces attention."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import JambaConfig
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models import utils
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid, SupportsPP
from vllm.model_executor.models.llama import LlamaAttention, LlamaMLP
from vllm.sequence import IntermediateTensors

from hw_plugin.layers import mamba1

_CARRIED = ["hidden_states", "residual"]  # From one pipeline stage to the next.


class _Attention(LlamaAttention):
    def _init_rotary_emb(self, *args: object, **kwargs: object) -> None:
        """Does nothing, since Jamba has no rotary embedding."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        qkv = self.qkv_proj(x)[0].split([self.q_size, self.kv_size, self.kv_size], 1)
        return self.o_proj(self.attn(*qkv))[0]


class _Mixture(nn.Module):
    def __init__(self, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        hf = config.model_config.hf_config
        self.router = ReplicatedLinear(
            hf.hidden_size, hf.num_experts, False, prefix=f"{prefix}.router"
        )
        self.experts = FusedMoEFactory(
            num_experts=hf.num_experts,
            top_k=hf.num_experts_per_tok,
            hidden_size=hf.hidden_size,
            intermediate_size=hf.intermediate_size,
            renormalize=False,
            quant_config=config.quant_config,
            prefix=f"{prefix}.experts",
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.router(x)[0])


class _Block(nn.Module):
    def __init__(self, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        hf, index = config.model_config.hf_config, utils.extract_layer_index(prefix)
        self._attends = hf.layers_block_type[index] == "attention"
        if self._attends:
            self.self_attn = _Attention(
                hf,
                hf.hidden_size,
                hf.num_attention_heads,
                hf.num_key_value_heads,
                quant_config=config.quant_config,
                cache_config=config.cache_config,
                prefix=f"{prefix}.self_attn",
            )
        else:
            self.mamba = mamba1.Mamba1(config, f"{prefix}.mamba")
        name = f"{prefix}.feed_forward"
        sizes = hf.hidden_size, hf.intermediate_size
        self.feed_forward = (
            _Mixture(config, name)
            if hf.layers_num_experts[index] > 1
            else LlamaMLP(*sizes, hf.hidden_act, config.quant_config, prefix=name)
        )
        self.input_layernorm = RMSNorm(hf.hidden_size, hf.rms_norm_eps)
        self.pre_ff_layernorm = RMSNorm(hf.hidden_size, hf.rms_norm_eps)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x, residual = self.pre_ff_layernorm(
            self.self_attn(x) if self._attends else self.mamba(x), residual
        )
        return self.feed_forward(x), residual


@support_torch_compile(
    dynamic_arg_dims={"input_ids": 0, "intermediate_tensors": 0, "inputs_embeds": 0}
)
class _Blocks(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        hf = vllm_config.model_config.hf_config
        self.embed_tokens = VocabParallelEmbedding(hf.vocab_size, hf.hidden_size)
        self.start_layer, self.end_layer, self.layers = utils.make_layers(
            hf.num_hidden_layers, lambda prefix: _Block(vllm_config, prefix), f"{prefix}.layers"
        )
        self.final_layernorm = RMSNorm(hf.hidden_size, hf.rms_norm_eps)

    def forward(
        self,
        input_ids: Tensor | None,
        intermediate_tensors: IntermediateTensors | None,
        inputs_embeds: Tensor | None,
    ) -> Tensor | IntermediateTensors:
        if intermediate_tensors is not None:
            x, residual = (intermediate_tensors[name] for name in _CARRIED)
        else:
            x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
            residual = torch.zeros_like(x)
        for block in self.layers[self.start_layer : self.end_layer]:
            x, residual = block(x, residual)
        if get_pp_group().is_last_rank:
            return self.final_layernorm(x, residual)[0]
        return IntermediateTensors(dict(zip(_CARRIED, (x, residual), strict=True)))


class JambaForCausalLM(nn.Module, HasInnerState, IsHybrid, SupportsPP):
    hf_to_vllm_mapper = utils.WeightsMapper(
        orig_to_new_stacked={
            **{f".{part}_proj": (".qkv_proj", part) for part in "qkv"},
            ".feed_forward.gate_proj": (".feed_forward.gate_up_proj", 0),
            ".feed_forward.up_proj": (".feed_forward.gate_up_proj", 1),
        }
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        hf: JambaConfig = vllm_config.model_config.hf_config
        self.config = hf
        self.model = _Blocks(vllm_config=vllm_config, prefix=utils.maybe_prefix(prefix, "model"))
        self.lm_head = ParallelLMHead(hf.vocab_size, hf.hidden_size)
        if hf.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(hf.vocab_size)
        self.make_empty_intermediate_tensors = utils.make_empty_intermediate_tensors_factory(
            _CARRIED, hf.hidden_size
        )

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Any:
        return mamba1.state_shapes(vllm_config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> Any:
        return mamba1.state_types(vllm_config)

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return mamba_utils.get_conv_copy_spec, mamba_utils.get_temporal_copy_spec

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        return self.model(input_ids, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return utils.AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)
