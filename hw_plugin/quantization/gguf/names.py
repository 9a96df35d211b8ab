"""Gives a GGUF file's tensors the names and the arrangement that they have in transformers.

This undoes what llama.cpp's converter did. Quantized tensors are LazyWeights, so moving their rows
about costs nothing and changes no value.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hw_plugin.quantization.gguf.configs import Config
from hw_plugin.quantization.gguf.container import File, refuse_file

# One layer's tensors, by their names within it.
Layer = dict[str, Tensor]


def table(pairs: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in pairs.split())


_OUTER = table(
    "token_embd=model.embed_tokens output_norm=model.norm output=lm_head "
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
_GRANITE = table(
    "ffn_gate_inp=block_sparse_moe.router.layer ffn_gate_up_exps=block_sparse_moe.input_linear "
    "ffn_down_exps=block_sparse_moe.output_linear ffn_gate_up_shexp=shared_mlp.input_linear "
    "ffn_down_shexp=shared_mlp.output_linear ssm_in=mamba.in_proj ssm_conv1d=mamba.conv1d "
    "ssm_dt.bias=mamba.dt_bias ssm_a=mamba.A_log ssm_d=mamba.D ssm_norm=mamba.norm "
    "ssm_out=mamba.out_proj"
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
_BERT = table(
    "token_embd=embeddings.word_embeddings token_types=embeddings.token_type_embeddings "
    "position_embd=embeddings.position_embeddings token_embd_norm=embeddings.LayerNorm "
    "attn_q=attention.self.query attn_k=attention.self.key attn_v=attention.self.value "
    "attn_output=attention.output.dense attn_output_norm=attention.output.LayerNorm "
    "ffn_up=intermediate.dense ffn_down=output.dense layer_output_norm=output.LayerNorm"
)
# By the start of transformers' model type. The first that fits counts.
_NAMES = {
    "qwen": _QWEN,
    "mixtral": _MIXTRAL,
    "gemma": _GEMMA,
    "phimoe": _MIXTRAL,
    "phi3": table("attn_qkv=self_attn.qkv_proj ffn_up=mlp.gate_up_proj"),
    "phi": table(
        "attn_output=self_attn.dense ffn_up=mlp.fc1 ffn_down=mlp.fc2 "
        "output_norm=model.final_layernorm"
    ),
    "granitemoe": _GRANITE,
    "gpt_oss": _GPT_OSS,
    "deepseek": _DEEPSEEK,
    "bert": _BERT,
}


def _change(layer: Layer, stem: str, change: Callable[[Tensor], Tensor]) -> None:
    for name in {stem, f"{stem}.weight", f"{stem}.bias"} & layer.keys():
        layer[name] = change(layer[name])


def _split(layer: Layer, whole: str, stems: str, sizes: list[int], dim: int = 0) -> None:
    for kind in ("weight", "bias"):
        if f"{whole}.{kind}" in layer:
            parts = layer.pop(f"{whole}.{kind}").split(sizes, dim)
            layer.update(zip((f"{stem}.{kind}" for stem in stems.split()), parts, strict=True))


def _join_gates(layer: Layer, suffix: str, alternate: bool = False) -> None:
    for kind, dim in (("weight", -2), ("bias", -1)):
        if f"ffn_gate{suffix}.{kind}" in layer:
            both = [layer.pop(f"ffn_{part}{suffix}.{kind}") for part in ("gate", "up")]
            joined = torch.stack(both, 2).flatten(1, 2) if alternate else torch.cat(both, dim)
            layer[f"ffn_gate_up{suffix}.{kind}"] = joined


def _unfuse(layer: Layer, config: Config) -> None:
    """The converter joins these only if it is asked to, or if it is recent."""
    if "ssm_a" not in layer and config["model_type"] != "phi3" and "attn_qkv.weight" in layer:
        queries = layer["attn_output.weight"].shape[1] * (1 + ("linear_key_head_dim" in config))
        keys = (len(layer["attn_qkv.weight"]) - queries) // 2
        _split(layer, "attn_qkv", "attn_q attn_k attn_v", [queries, keys, keys])
    if (fused := layer.get("ffn_gate_up_exps.weight")) is not None:
        _split(layer, "ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps", [fused.shape[1] // 2] * 2, 1)
    if (fused := layer.get("attn_qkv_gate.weight")) is not None:
        values = layer["ssm_out.weight"].shape[1]
        _split(layer, "attn_qkv_gate", "attn_qkv attn_gate", [len(fused) - values, values])
    if (fused := layer.get("ssm_beta_alpha.weight")) is not None:
        _split(layer, "ssm_beta_alpha", "ssm_beta ssm_alpha", [len(fused) // 2] * 2)


def _regroup(values: Tensor, sizes: tuple[int, int, int], dim: int = 0, first: int = 0) -> Tensor:
    """Takes a dimension from `first` on as [-1, *sizes], and swaps the first two of `sizes`."""
    order = torch.arange(values.shape[dim])
    order[first:] = order[first:].view(-1, *sizes).transpose(1, 2).flatten()
    return values.index_select(dim, order)


def _delta_net(layer: Layer, config: Config) -> None:
    groups, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    each, keys = config["linear_num_value_heads"] // groups, groups * config["linear_key_head_dim"]
    if config["model_type"] == "qwen3_next":
        if "attn_gate.weight" in layer:  # transformers has all four for one group, then the next.
            parts = layer.pop("attn_qkv.weight").split([keys, keys, groups * each * size])
            grouped = [
                x.unflatten(0, (groups, -1)) for x in (*parts, layer.pop("attn_gate.weight"))
            ]
            layer["ssm_in.weight"] = torch.cat(grouped, 1).flatten(0, 1)
        return
    # The file has the first value head of every group, then the second, and so on.
    for stems, width, dim, first in (
        ("attn_qkv ssm_conv1d", size, 0, 2 * keys),
        ("attn_gate", size, 0, 0),
        ("ssm_beta ssm_alpha ssm_a ssm_dt", 1, 0, 0),
        ("ssm_out", size, 1, 0),
    ):
        for name in [name for name in layer if name.partition(".")[0] in stems.split()]:
            layer[name] = _regroup(layer[name], (each, groups, width), dim, first)


def _rearrange(layer: Layer, config: Config, architecture: str) -> None:
    model_type = config["model_type"]
    _unfuse(layer, config)
    if architecture.startswith(("llama", "mistral", "granite")):
        # The file has the two halves of each head in alternate rows.
        for stem in ("attn_q", "attn_k"):
            _change(layer, stem, lambda rows: _regroup(rows, (config["head_dim"] // 2, 2, 1)))
    if "ssm_a" in layer:
        for stem in ("ssm_a", "ssm_d", "ssm_norm"):
            _change(layer, stem, lambda values: values.flatten().clone())
        _change(layer, "ssm_a", lambda rates: (-rates).log())
        if model_type.startswith("qwen"):
            _delta_net(layer, config)
        layer["ssm_conv1d.weight"] = layer["ssm_conv1d.weight"].unsqueeze(1)
    _change(layer, "ffn_gate_inp_shexp", lambda gate: gate.view(1, -1))
    if "attn_k_b.weight" in layer:
        halves = layer.pop("attn_k_b.weight").mT, layer.pop("attn_v_b.weight")
        layer["attn_kv_b.weight"] = torch.cat(halves, 1).flatten(0, 1)
    if model_type == "granitemoehybrid" and "ffn_down.weight" in layer:
        for part in ("gate", "up", "down"):
            layer[f"ffn_{part}_shexp.weight"] = layer.pop(f"ffn_{part}.weight")
    if model_type.startswith(("granitemoe", "gemma4", "gpt_oss")):
        _join_gates(layer, "_exps", alternate=model_type == "gpt_oss")
        _join_gates(layer, "_shexp")
    if model_type == "gpt_oss":
        for name in ("ffn_gate_up_exps.weight", "ffn_down_exps.weight"):
            layer[name] = layer[name].mT


def renamed(file: File, name: str, names: dict[str, str]) -> str:
    """A table may have the whole name, or all of it but `.weight` or `.bias`."""
    stem, _, kind = name.rpartition(".")
    if name not in names and not (stem in names and kind in ("weight", "bias")):
        refuse_file(file.path, f"its tensor {name} is unknown", "Use the original checkpoint")
    return names.get(name) or f"{names[stem]}.{kind}"


def text_weights(file: File, tensors: Layer, config: Config) -> Iterator[tuple[str, Tensor]]:
    model_type = config["model_type"]
    own = next((names for start, names in _NAMES.items() if model_type.startswith(start)), {})
    names = _OUTER | _USUAL | own
    # transformers adds the 1 to these norms' weights as it runs, and the converter has added it.
    less_one = model_type in ("gemma2", "gemma3_text") or "linear_key_head_dim" in config
    layers: dict[int, Layer] = defaultdict(dict)
    for name, tensor in tensors.items():
        if less_one and name.endswith("norm.weight") and "ssm_norm" not in name:
            tensor = tensor.float() - 1
        if found := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            layers[int(found[1])][found[2]] = tensor
        elif not name.startswith("rope_"):  # Those are in the configuration.
            rows = tensor.view(-1, config["hidden_size"]) if "token_types" in name else tensor
            yield renamed(file, name, names), rows
    prefix = "encoder.layer" if model_type == "bert" else "model.layers"
    for number in range(config["num_hidden_layers"]):
        _rearrange(layer := layers.pop(number, {}), config, file.architecture)
        for name, tensor in layer.items():
            start, is_stack, end = f"{prefix}.{number}.{renamed(file, name, names)}".partition("*")
            if is_stack:
                yield from (
                    (f"{start}{n}{end}", matrix) for n, matrix in enumerate(tensor.unbind())
                )
            else:
                yield start, tensor
