"""LFM2."""

from hw_plugin.formats.gguf import keys, layout, names, tokenizer
from hw_plugin.formats.gguf.architecture import Architecture, Ollama
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, expert_sizes, layers_with, named

TITLE = "LFM2"


def _lfm2(file: File, config: Config) -> Config:
    is_conv = layers_with(file, "shortconv.conv.weight")
    found = {
        "layer_types": ["conv" if conv else "full_attention" for conv in is_conv],
        "conv_L_cache": file.get(".shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
    }
    if not (sizes := expert_sizes(file, "num_experts", "moe_intermediate_size")):
        return found | named("lfm2", "Lfm2ForCausalLM") | {"block_auto_adjust_ff_dim": False}
    keys.expect(file, ".expert_gating_func", 2)
    return (found | sizes | named("lfm2_moe", "Lfm2MoeForCausalLM")) | {
        "num_dense_layers": layers_with(file, "ffn_gate_inp.weight").index(True),
        "use_expert_bias": file.has("exp_probs_b.bias"),
        "routed_scaling_factor": file.get(".expert_weights_scale", 0) or 1.0,
    }


def _restore_convolution(layer: Layer, config: Config, file: File) -> None:
    layout.change(layer, "shortconv.conv.weight", lambda weight: weight.unsqueeze(1))


def _mend(file: File, written_as: str) -> None:
    if "token_embd_norm.weight" not in file.tensors:
        file.rename_tensors({"^output_norm": "token_embd_norm"})
        file.keys[tokenizer.PRE] = "lfm2"


_LFM2 = names.under("feed_forward", names.MIXTRAL) | table(
    "token_embd_norm=model.embedding_norm attn_norm=operator_norm ffn_norm=ffn_norm "
    "shortconv.conv=conv.conv shortconv.in_proj=conv.in_proj shortconv.out_proj=conv.out_proj "
    "attn_q_norm=self_attn.q_layernorm attn_k_norm=self_attn.k_layernorm "
    "attn_output=self_attn.out_proj ffn_gate=feed_forward.w1 ffn_down=feed_forward.w2 "
    "ffn_up=feed_forward.w3 exp_probs_b.bias=feed_forward.expert_bias"
)

_STEPS = layout.split_qkv, _restore_convolution
ARCHITECTURES = dict.fromkeys(
    ("lfm2", "lfm2moe"),
    Architecture(_lfm2, _LFM2, _STEPS, ollama=Ollama(splitting="lfm2", mend=_mend)),
)
