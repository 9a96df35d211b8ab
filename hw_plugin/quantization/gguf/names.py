"""Gives a GGUF file's tensors the names that they have in transformers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from hw_plugin.quantization.gguf.configs.common import Config, per_layer
from hw_plugin.quantization.gguf.container import File, refuse_file
from hw_plugin.quantization.gguf.layout import Layer, rearrange


def table(pairs: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in pairs.split())


_OUTER = table(
    "blk=model.layers token_embd=model.embed_tokens output_norm=model.norm output=lm_head "
    "per_layer_token_embd=model.embed_tokens_per_layer "
    "per_layer_model_proj=model.per_layer_model_projection "
    "per_layer_proj_norm=model.per_layer_projection_norm"
)
_USUAL = table(
    "attn_norm=input_layernorm ffn_norm=post_attention_layernorm "
    "post_attention_norm=post_attention_layernorm attn_output=self_attn.o_proj "
    "attn_q=self_attn.q_proj attn_k=self_attn.k_proj attn_v=self_attn.v_proj "
    "attn_q_norm=self_attn.q_norm attn_k_norm=self_attn.k_norm "
    "ffn_gate=mlp.gate_proj ffn_up=mlp.up_proj ffn_down=mlp.down_proj ffn_gate_inp=mlp.gate "
    "ffn_gate_exps=mlp.experts.*.gate_proj ffn_up_exps=mlp.experts.*.up_proj "
    "ffn_down_exps=mlp.experts.*.down_proj"
)
_QWEN = table(
    "ffn_gate_shexp=mlp.shared_expert.gate_proj ffn_up_shexp=mlp.shared_expert.up_proj "
    "ffn_down_shexp=mlp.shared_expert.down_proj ffn_gate_inp_shexp=mlp.shared_expert_gate "
    "attn_qkv=linear_attn.in_proj_qkv attn_gate=linear_attn.in_proj_z "
    "ssm_beta=linear_attn.in_proj_b ssm_alpha=linear_attn.in_proj_a ssm_ba=linear_attn.in_proj_ba "
    "ssm_in=linear_attn.in_proj_qkvz ssm_conv1d=linear_attn.conv1d ssm_a=linear_attn.A_log "
    "ssm_dt.bias=linear_attn.dt_bias ssm_norm=linear_attn.norm ssm_out=linear_attn.out_proj"
)
_MIXTRAL = table(
    "ffn_gate_inp=block_sparse_moe.gate ffn_gate_exps=block_sparse_moe.experts.*.w1 "
    "ffn_down_exps=block_sparse_moe.experts.*.w2 ffn_up_exps=block_sparse_moe.experts.*.w3"
)
_GEMMA = table(
    "ffn_norm=pre_feedforward_layernorm post_ffw_norm=post_feedforward_layernorm "
    "pre_ffw_norm_2=pre_feedforward_layernorm_2 post_ffw_norm_1=post_feedforward_layernorm_1 "
    "post_ffw_norm_2=post_feedforward_layernorm_2 layer_output_scale.weight=layer_scalar "
    "inp_gate=per_layer_input_gate proj=per_layer_projection post_norm=post_per_layer_input_norm "
    "ffn_gate_inp.weight=router.proj.weight ffn_gate_inp.scale=router.scale "
    "ffn_gate_up_exps.weight=experts.gate_up_proj ffn_down_exps.weight=experts.down_proj "
    "ffn_down_exps.scale=router.per_expert_scale"
)
_GEMMA3N = _GEMMA | table(
    "altup_proj=model.altup_projections.* altup_unembd_proj=model.altup_unembed_projections.* "
    "altup_correct_coef=altup.correction_coefs altup_predict_coef=altup.prediction_coefs "
    "altup_correct_scale.weight=altup.correct_output_scale altup_router=altup.modality_router "
    "altup_router_norm=altup.router_norm laurel_l=laurel.linear_left laurel_r=laurel.linear_right "
    "laurel_post_norm=laurel.post_laurel_norm"
)
_MAMBA = table(
    "ssm_in=mamba.in_proj ssm_conv1d=mamba.conv1d ssm_dt.bias=mamba.dt_bias ssm_a=mamba.A_log "
    "ssm_d=mamba.D ssm_norm=mamba.norm ssm_out=mamba.out_proj"
)
_GRANITE = _MAMBA | table(
    "ffn_gate_inp=block_sparse_moe.router.layer ffn_gate_up_exps=block_sparse_moe.input_linear "
    "ffn_down_exps=block_sparse_moe.output_linear ffn_gate_up_shexp=shared_mlp.input_linear "
    "ffn_down_shexp=shared_mlp.output_linear"
)
_GPT_OSS = table(
    "attn_sinks.weight=self_attn.sinks ffn_gate_inp=mlp.router "
    "ffn_gate_up_exps.weight=mlp.experts.gate_up_proj ffn_down_exps.weight=mlp.experts.down_proj "
    "ffn_gate_up_exps.bias=mlp.experts.gate_up_proj_bias "
    "ffn_down_exps.bias=mlp.experts.down_proj_bias"
)
_DEEPSEEK = table(
    "attn_q_a=self_attn.q_a_proj attn_q_b=self_attn.q_b_proj attn_kv_b=self_attn.kv_b_proj "
    "attn_kv_a_mqa=self_attn.kv_a_proj_with_mqa attn_q_a_norm=self_attn.q_a_layernorm "
    "attn_kv_a_norm=self_attn.kv_a_layernorm exp_probs_b.bias=mlp.gate.e_score_correction_bias "
    "ffn_gate_shexp=mlp.shared_experts.gate_proj ffn_up_shexp=mlp.shared_experts.up_proj "
    "ffn_down_shexp=mlp.shared_experts.down_proj"
)


def _under(module: str, names: dict[str, str]) -> dict[str, str]:
    """The names within a layer's module, for a model that calls that module something else."""
    return {name: f"{module}.{path.partition('.')[2]}" for name, path in names.items()}


_ATTENTION = {name: path for name, path in _USUAL.items() if path.startswith("self_attn.")}
_MLP = {name: path for name, path in (_USUAL | _DEEPSEEK).items() if path.startswith("mlp.")}
_FEED_FORWARD = _under("feed_forward", _MLP)
_LLAMA4 = (
    _FEED_FORWARD
    | table(
        "ffn_gate_inp=feed_forward.router ffn_down_exps.weight=feed_forward.experts.down_proj "
        "ffn_gate_up_exps.weight=feed_forward.experts.gate_up_proj"
    )
    | {f"ffn_{x}_shexp": f"feed_forward.shared_expert.{x}_proj" for x in ("gate", "up", "down")}
)
_FALCON_H1 = (
    _MAMBA | _FEED_FORWARD | table("output_norm=model.final_layernorm ffn_norm=pre_ff_layernorm")
)
_JAMBA = _FALCON_H1 | table(
    "ffn_gate_inp=feed_forward.router ssm_x=mamba.x_proj ssm_dt=mamba.dt_proj "
    "ssm_dt.bias=mamba.dt_proj.bias ssm_dt_norm=mamba.dt_layernorm ssm_b_norm=mamba.b_layernorm "
    "ssm_c_norm=mamba.c_layernorm"
)
_BACKBONE = _under("mixer", _MAMBA | _ATTENTION | _MLP) | table(
    "blk=backbone.layers token_embd=backbone.embeddings output_norm=backbone.norm_f attn_norm=norm "
    "ffn_latent_down=mixer.fc1_latent_proj ffn_latent_up=mixer.fc2_latent_proj"
)
_LFM2 = _under("feed_forward", _MIXTRAL) | table(
    "token_embd_norm=model.embedding_norm attn_norm=operator_norm ffn_norm=ffn_norm "
    "shortconv.conv=conv.conv shortconv.in_proj=conv.in_proj shortconv.out_proj=conv.out_proj "
    "attn_q_norm=self_attn.q_layernorm attn_k_norm=self_attn.k_layernorm "
    "attn_output=self_attn.out_proj ffn_gate=feed_forward.w1 ffn_down=feed_forward.w2 "
    "ffn_up=feed_forward.w3 exp_probs_b.bias=feed_forward.expert_bias"
)
_GLM4 = table(
    "ffn_up=mlp.gate_up_proj post_attention_norm=post_self_attn_layernorm "
    "post_ffw_norm=post_mlp_layernorm"
)
_GPT2 = table(
    "blk=transformer.h token_embd=transformer.wte position_embd=transformer.wpe "
    "output_norm=transformer.ln_f attn_norm=ln_1 ffn_norm=ln_2 attn_qkv=attn.c_attn "
    "attn_output=attn.c_proj ffn_up=mlp.c_fc ffn_down=mlp.c_proj"
)
_GPT_NEOX = table(
    "blk=gpt_neox.layers token_embd=gpt_neox.embed_in output_norm=gpt_neox.final_layer_norm "
    "output=embed_out attn_qkv=attention.query_key_value attn_output=attention.dense "
    "ffn_up=mlp.dense_h_to_4h ffn_down=mlp.dense_4h_to_h"
)
_BLOOM = _GPT_NEOX | table(
    "blk=transformer.h token_embd=transformer.word_embeddings output_norm=transformer.ln_f "
    "token_embd_norm=transformer.word_embeddings_layernorm output=lm_head "
    "attn_qkv=self_attention.query_key_value attn_output=self_attention.dense"
)
_BERT = table(
    "blk=encoder.layer "
    "token_embd=embeddings.word_embeddings token_types=embeddings.token_type_embeddings "
    "position_embd=embeddings.position_embeddings token_embd_norm=embeddings.LayerNorm "
    "attn_q=attention.self.query attn_k=attention.self.key attn_v=attention.self.value "
    "attn_output=attention.output.dense attn_output_norm=attention.output.LayerNorm "
    "ffn_up=intermediate.dense ffn_down=output.dense layer_output_norm=output.LayerNorm"
)
_NOMIC = _BERT | table(
    "blk=encoder.layers attn_qkv=attn.qkv_proj attn_output=attn.out_proj attn_output_norm=attn_ln "
    "ffn_up=mlp.up_proj ffn_down=mlp.down_proj layer_output_norm=mlp_ln"
)
# By the start of transformers' model type. The first that fits counts.
_NAMES = {
    "qwen": _QWEN,
    "mixtral": _MIXTRAL,
    "gemma3n": _GEMMA3N,
    **dict.fromkeys(("gemma2", "gemma3", "gemma4"), _GEMMA),
    "phimoe": _MIXTRAL,
    "phi3": table("attn_qkv=self_attn.qkv_proj ffn_up=mlp.gate_up_proj"),
    "phi": table(
        "attn_output=self_attn.dense ffn_up=mlp.fc1 ffn_down=mlp.fc2 "
        "output_norm=model.final_layernorm"
    ),
    "granitemoe": _GRANITE,
    "gpt_oss": _GPT_OSS,
    **dict.fromkeys(("deepseek", "glm4_moe"), _DEEPSEEK),
    "glm4": _GLM4,
    "llama4": _LLAMA4,
    "minimax": _MIXTRAL | table("exp_probs_b.bias=block_sparse_moe.e_score_correction_bias"),
    "ernie": _MLP | table("exp_probs_b.bias=mlp.moe_statics.e_score_correction_bias"),
    "olmo": table("post_ffw_norm=post_feedforward_layernorm"),
    "apertus": table("attn_norm=attention_layernorm ffn_norm=feedforward_layernorm"),
    "gpt2": _GPT2,
    "gpt_neox": _GPT_NEOX,
    "bloom": _BLOOM,
    "lfm2": _LFM2,
    "falcon_h1": _FALCON_H1,
    "jamba": _JAMBA,
    **dict.fromkeys(("mamba2", "nemotron_h"), _BACKBONE),
    "bert": _BERT,
    "nomic_bert": _NOMIC,
}


def renamed(file: File, name: str, names: dict[str, str]) -> str:
    """A table may have the whole name, or all of it but `.weight` or `.bias`."""
    stem, _, kind = name.rpartition(".")
    if name == "ffn_norm":  # Falcon-H1's has no suffix.
        return f"{names[name]}.weight"
    if name not in names and not (stem in names and kind in ("weight", "bias")):
        refuse_file(file.path, f"its tensor {name} is unknown", "Use the original checkpoint")
    return names.get(name) or f"{names[stem]}.{kind}"


def _unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A star in a name stands for the number of each matrix in a stack."""
    start, is_stack, end = name.partition("*")
    if is_stack:
        yield from ((f"{start}{n}{end}", matrix) for n, matrix in enumerate(tensor.unbind()))
    else:
        yield name, tensor


def _xielu(file: File) -> Iterator[tuple[str, Tensor]]:
    """The file has the parameters of Apertus' activation among its keys."""
    for name in ("alpha_p", "alpha_n", "beta", "eps"):
        for number, value in enumerate(per_layer(file, f"xielu.{name}")):
            values = [value] if name.startswith("alpha") else value
            yield f"model.layers.{number}.mlp.act_fn.{name}", torch.tensor(values)


def text_weights(file: File, tensors: Layer, config: Config) -> Iterator[tuple[str, Tensor]]:
    model_type = config["model_type"]
    own = next((names for start, names in _NAMES.items() if model_type.startswith(start)), {})
    names = _OUTER | _USUAL | own
    # transformers adds the 1 to these norms' weights as it runs, and the converter has added it.
    less_one = model_type in ("gemma", "gemma2", "gemma3_text") or "linear_key_head_dim" in config
    layers: dict[int, Layer] = defaultdict(dict)
    for name, tensor in tensors.items():
        if less_one and name.endswith("norm.weight") and "ssm_norm" not in name:
            tensor = tensor.float() - 1
        if found := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            layers[int(found[1])][found[2]] = tensor
        elif not name.startswith("rope_"):  # Those are in the configuration.
            rows = tensor.view(-1, config["hidden_size"]) if "token_types" in name else tensor
            yield from _unstacked(renamed(file, name, names), rows)
    for number in range(config["num_hidden_layers"]):
        rearrange(layer := layers.pop(number, {}), config, file)
        for name, tensor in layer.items():
            yield from _unstacked(f"{names['blk']}.{number}.{renamed(file, name, names)}", tensor)
    if model_type == "apertus":
        yield from _xielu(file)
