"""Every generation of Gemma."""

from statistics import NormalDist
from typing import Any

import transformers as hf

from hw_plugin.formats.gguf import layout, names, pooling, tokenizer, vision
from hw_plugin.formats.gguf.architecture import Architecture, Ollama, Tower
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import (
    Config,
    expert_sizes,
    layer_count,
    named,
    per_layer,
    sliding_layers,
    two_ropes,
)

TITLE = "Gemma 1 to 4, EmbeddingGemma"


def _since_gemma2(file: File, config: Config, layers_of_27b: int = 0, cap: float = 0) -> Config:
    is_27b = layer_count(file) == layers_of_27b
    width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {
        "query_pre_attn_scalar": width,
        "hidden_activation": "gelu_pytorch_tanh",
        "final_logit_softcapping": file.get(".final_logit_softcapping", cap) or None,
    }


def _gemma(file: File, config: Config) -> Config:
    return named("gemma", "GemmaForCausalLM") | {"hidden_act": "gelu_pytorch_tanh"}


def _gemma2(file: File, config: Config) -> Config:
    found = named("gemma2", "Gemma2ForCausalLM") | _since_gemma2(file, config, 46, cap=30.0)
    cap = file.get(".attn_logit_softcapping", 50.0)
    return found | sliding_layers(file, 2, 4096) | {"attn_logit_softcapping": cap}


def _gemma3(file: File, config: Config) -> Config:
    found = named("gemma3_text", "Gemma3ForCausalLM") | _since_gemma2(file, config, 62)
    return found | sliding_layers(file, 6) | two_ropes(file, config["rope_parameters"])


def _gemma3n(file: File, config: Config) -> Config:
    found = named("gemma3n_text", "Gemma3nForCausalLM") | _since_gemma2(file, config, cap=30.0)
    count, (rows, width) = layer_count(file), file.shape("per_layer_token_embd.weight")
    # The file has how many standard deviations above the mean an activation must be.
    sparsity = map(NormalDist().cdf, file.get(".activation_sparsity_scale"))
    return (found | sliding_layers(file, 5) | two_ropes(file, config["rope_parameters"])) | {
        "intermediate_size": per_layer(file, ".feed_forward_length"),
        "activation_sparsity_pattern": [round(share, 6) for share in sparsity],
        "altup_active_idx": file.get(".altup.active_idx", 0),
        "altup_correct_scale": file.get(".altup.correct_scale", True),
        "altup_num_inputs": file.get(".altup.num_inputs", 4),
        "laurel_rank": file.shape("blk.0.laurel_l.weight")[0],
        "num_kv_shared_layers": int(file.get(".attention.shared_kv_layers", max(count - 20, 0))),
        "hidden_size_per_layer_input": file.get(
            ".embedding_length_per_layer_input", width // count
        ),
        "vocab_size_per_layer_input": rows,
    }


def _gemma4(file: File, config: Config) -> Config:
    found = named("gemma4_text", "Gemma4ForCausalLM") | _since_gemma2(file, config, cap=30.0)
    found |= sliding_layers(file, 6)
    full, sliding = map(found["layer_types"].index, ("full_attention", "sliding_attention"))
    kv_heads = per_layer(file, ".attention.head_count_kv")
    # A frequency that is not used is divided by 1e30.
    share = float((file.tensors["rope_freqs.weight"].data < 1e10).mean())
    turning = config["rope_parameters"] | {
        "rope_type": "proportional",
        "partial_rotary_factor": share,
    }
    if experts := expert_sizes(file, "num_experts", "moe_intermediate_size"):
        found |= experts | {
            "enable_moe_block": True,
            "top_k_experts": config["num_experts_per_tok"],
        }
    if (
        f"blk.{full}.attn_k.weight" in file.tensors
        and f"blk.{full}.attn_v.weight" not in file.tensors
    ):
        found |= {"attention_k_eq_v": True, "num_global_key_value_heads": kv_heads[full]}
    widths = per_layer(file, ".feed_forward_length")
    return (found | two_ropes(file, turning)) | {
        "head_dim": file.get(".attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads[sliding],
        "num_kv_shared_layers": file.get(".attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.get(".embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
    }


def _assistant(file: File, config: Config) -> Config:
    found = _gemma4(file, config)
    full = found["layer_types"].index("full_attention")
    file.get(".embedding_length_out")  # `_around_assistant` has it.
    return found | {
        "final_logit_softcapping": file.get(".final_logit_softcapping", 0) or None,
        "num_kv_shared_layers": layer_count(file),
        "vocab_size_per_layer_input": 0,
        "attention_k_eq_v": True,  # Without this, the next one is ignored.
        "num_global_key_value_heads": per_layer(file, ".attention.head_count_kv")[full],
    }


def _around_assistant(file: File, text: Config) -> Config:
    whole = named("gemma4_assistant", "Gemma4AssistantForCausalLM")
    return whole | {"text_config": text, "backbone_hidden_size": file.get(".embedding_length_out")}


def _embedding_gemma(file: File, config: Config) -> Config:
    for name in pooling.PROJECTIONS:  # The tensors' shapes say the same.
        file.get(f".{name}_feat_in", 0), file.get(f".{name}_feat_out", 0)
    own = {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True}
    return _gemma3(file, config) | own


def _with_images(file: File, tower: File, text: Config) -> tuple[Config, Any]:
    encoder = vision.siglip(tower) | {"vision_use_head": False}
    side = encoder["image_size"]
    length = (side // encoder["patch_size"] // vision.key(tower, "projector.scale_factor", 4)) ** 2
    marks = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    named = {f"{name}_token": mark for name, mark in marks.items()}
    tokens = tokenizer.build(file, extra_special_tokens=named)
    images = hf.Gemma3ImageProcessor(size={"height": side, "width": side}, **vision.pixels(tower))
    processor = hf.Gemma3Processor(images, tokens, tokens.chat_template, image_seq_length=length)
    ids = {f"{name}_index": tokens.convert_tokens_to_ids(mark) for name, mark in named.items()}
    return vision.whole(
        "gemma3", "Gemma3", text, encoder, mm_tokens_per_image=length, **ids
    ), processor


def _restore_tower(tensors: Layer, tower: File) -> None:
    layout.change(tensors, "mm.soft_emb_norm", lambda weight: weight - 1)


def _cut_vocabulary(file: File, written_as: str) -> None:
    """Drops the tokens that stand for images, where they have no embedding."""
    rows = file.shape("token_embd.weight")[0]
    for key in (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")):
        file.keys[key] = file.get(key, [])[:rows]


def _mend_gemma3(file: File, written_as: str) -> None:
    """Trims the vocabulary, and fills in the keys that a file with Ollama's signs lacks."""
    signs = [".mm.tokens_per_image", ".rope.global.freq_base", ".rope.local.freq_base"]
    signs += ["tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"]
    if (
        any(file.whole_key(key) in file.keys for key in signs)
        or any(name.startswith(names.NOT_TEXT) for name in file.tensors)
        or "gemma3.attention.layer_norm_rms_epsilon" not in file.keys
    ):
        file.assume({".attention.layer_norm_rms_epsilon": 1e-6, ".rope.freq_base": 1e6})
        if file.get(".context_length") >= 131072:
            file.assume({".rope.scaling.type": "linear", ".rope.scaling.factor": 8.0})
    _cut_vocabulary(file, written_as)


def _mend_gemma4(file: File, written_as: str) -> None:
    if file.get("tokenizer.ggml.model", "") == "llama":
        file.keys["tokenizer.ggml.model"] = "gemma4"


_GEMMA = table(
    "per_layer_token_embd=model.embed_tokens_per_layer "
    "per_layer_model_proj=model.per_layer_model_projection "
    "per_layer_proj_norm=model.per_layer_projection_norm "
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

_PROJECTOR = table(
    "mm.input_projection.weight=multi_modal_projector.mm_input_projection_weight "
    "mm.soft_emb_norm=multi_modal_projector.mm_soft_emb_norm"
)
_TOWER = Tower(
    "gemma3",
    _with_images,
    "language_model.model.",
    "vision_tower.vision_model",
    vision.SIGLIP | _PROJECTOR,
    _restore_tower,
)
ARCHITECTURES = {
    "gemma": Architecture(_gemma, adds_one_to_norms=True),
    "gemma2": Architecture(_gemma2, _GEMMA, adds_one_to_norms=True),
    "gemma3": Architecture(
        _gemma3,
        _GEMMA,
        adds_one_to_norms=True,
        tower=_TOWER,
        ollama=Ollama(mend=_mend_gemma3, pixels=vision.HALVES),
    ),
    "gemma3n": Architecture(_gemma3n, _GEMMA3N, ollama=Ollama(mend=_cut_vocabulary)),
    "gemma4": Architecture(
        _gemma4, _GEMMA, (layout.split_qkv, layout.join_gates), ollama=Ollama(mend=_mend_gemma4)
    ),
    "gemma4-assistant": Architecture(
        _assistant,
        _GEMMA | table("nextn.pre_projection=pre_projection nextn.post_projection=post_projection"),
        set_aside=lambda file: ("masked_embd_centroids", "masked_embd_ordering"),
        wrap=_around_assistant,
        has_drafts=True,
        drafts_by="mtp",
    ),
    "gemma-embedding": Architecture(
        _embedding_gemma,
        {name: path.removeprefix("model.") for name, path in (names.USUAL | _GEMMA).items()},
        adds_one_to_norms=True,
        set_aside=lambda file: pooling.PROJECTIONS,
        is_encoder=True,
    ),
}
