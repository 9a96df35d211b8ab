"""Reads a file that Ollama's converter wrote as if llama.cpp's had written it.

Ollama has its own names for some architectures, keys and tensors, leaves out what its engine
assumed, and keeps a vision tower in the model's file. Any other file passes through unchanged.
"""

from __future__ import annotations

import copy
import re
from typing import Any

from hw_plugin.quantization.gguf.container import File
from hw_plugin.quantization.gguf.names import table

_ARCHITECTURES = table("gptoss=gpt-oss qwen25vl=qwen2vl glm4moelite=deepseek2 olmo3=olmo2")
_ARCHITECTURES["nemotron_h_omni"] = "nemotron_h"
_KEYS = table(
    ".rope.global.freq_base=.rope.freq_base .rope.local.freq_base=.rope.freq_base_swa "
    ".rope.freq_base_local=.rope.freq_base_swa .rope.mrope_section=.rope.dimension_sections "
    ".mrope_sections=.rope.dimension_sections .rope.scaling.beta_fast=.rope.scaling.yarn_beta_fast "
    ".rope.scaling.beta_slow=.rope.scaling.yarn_beta_slow "
    ".rope.scaling.extrapolation_factor=.rope.scaling.yarn_ext_factor "
    ".rope.scaling.mscale_all_dim=.rope.scaling.yarn_log_multiplier "
    ".rope.scaling_beta=.attention.temperature_scale"
)
# Patterns, with what takes their place.
_TENSORS = table(
    r"attn_out\.=attn_output. attn_sinks$=attn_sinks.weight ssm_dt$=ssm_dt.bias "
    r"ffn_gate_inp.per_expert_scale=ffn_down_exps.scale ffn_latent_in=ffn_latent_down "
    r"ffn_latent_out=ffn_latent_up"
)
_TOWER_TENSORS = table(
    r"^v.patch_embed(ding)?\.=v.patch_embd. ^v.(position_embedding|pos_embed)=v.position_embd "
    r"patch_embd_0.weight=patch_embd.weight patch_embd_1.weight=patch_embd.weight.1 "
    r"^v.(post_layernorm|merger.norm|merger.ln_q)=v.post_ln \.(layer_)?norm([12])=.ln\2 "
    r"^v.merger.(mlp.0|linear_fc1)=mm.0 ^v.merger.(mlp.2|linear_fc2)=mm.2 attn_output=attn_out "
    r"mlp.(linear_)?fc1=ffn_up mlp.(linear_)?fc2=ffn_down linear_fc=fc ^mm.mm_=mm."
)
_NOT_TEXT = "v.", "mm.", "a.", "mtp.", "model.vision_tower."
_PROJECTORS = {"gemma3": "gemma3", "qwen2vl": "qwen2.5vl_merger"} | dict.fromkeys(
    ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), "qwen3vl_merger"
)
# The splitting of a file that names none, by the start of its architecture's name.
_SPLITTING = table(
    "gpt-oss=gpt-4o mistral3=tekken lfm2=lfm2 llama4=llama4 qwen35=qwen35 qwen=qwen2"
)
_PRE = "tokenizer.ggml.pre"


def _assume(file: File, values: dict[str, Any]) -> None:
    file.keys = {file.whole_key(key): value for key, value in values.items()} | file.keys


def _rename_keys(file: File, old: str, new: str) -> None:
    file.keys = {
        new + key.removeprefix(old) if key.startswith(old) else key: value
        for key, value in file.keys.items()
    }


def _rename_tensors(file: File, patterns: dict[str, str]) -> None:
    for old, new in patterns.items():
        file.tensors = {re.sub(old, new, name): tensor for name, tensor in file.tensors.items()}


def _tower(file: File) -> File:
    """What an mmproj file would hold. Its projector's name says if it is one that we cannot run."""
    tower, architecture = copy.copy(file), file.architecture
    tower.tensors = {n: x for n, x in file.tensors.items() if n.startswith(("v.", "mm."))}
    _rename_keys(tower, f"{architecture}.vision.", "clip.vision.")
    stacked = file.get(".vision.deepstack_visual_indexes", [])
    numbered = {rf"deepstack_merger\.{n}\.": f"deepstack.{at}." for n, at in enumerate(stacked)}
    _rename_tensors(tower, _TOWER_TENSORS | numbered)
    mean = deviation = [0.5] * 3
    if architecture == "qwen2vl":
        mean, deviation = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
    vision = {
        "projector_type": _PROJECTORS.get(architecture, architecture),
        "projection_dim": file.get(".embedding_length"),
        "image_mean": mean,
        "image_std": deviation,
        "attention.layer_norm_epsilon": 1e-6,
        "n_wa_pattern": (file.get(".vision.fullatt_block_indexes", None) or [7])[0] + 1,
        "is_deepstack_layers": [n in stacked for n in range(file.get(".vision.block_count", 0))],
    }
    if count := file.get(".mm.tokens_per_image", 0):
        side = file.get(".vision.image_size") // file.get(".vision.patch_size")
        vision["projector.scale_factor"] = round(side / count**0.5)
    _assume(tower, {f"clip.vision.{key}": value for key, value in vision.items()})
    return tower


def _gemma3(file: File) -> None:
    """Ollama's files, which these signs tell from llama.cpp's, leave out what all models had."""
    signs = [".mm.tokens_per_image", ".rope.global.freq_base", ".rope.local.freq_base"]
    signs += ["tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"]
    if (
        any(file.whole_key(key) in file.keys for key in signs)
        or any(name.startswith(_NOT_TEXT) for name in file.tensors)
        or "gemma3.attention.layer_norm_rms_epsilon" not in file.keys
    ):
        base = file.get(".rope.global.freq_base", 1e6)
        _assume(file, {".attention.layer_norm_rms_epsilon": 1e-6, ".rope.freq_base": base})
        if file.get(".context_length") >= 131072:
            _assume(file, {".rope.scaling.type": "linear", ".rope.scaling.factor": 8.0})


def _mend_model(file: File, written_as: str) -> None:
    if written_as == "gptoss":
        _assume(file, {".rope.scaling.type": "yarn"})
        _rename_tensors(file, {"ffn_norm": "post_attention_norm"})
        file.keys[_PRE] = "gpt-4o"
    elif written_as == "glm4moelite":
        sizes = {
            f".attention.{x}_length_mla": file.get(".attention.key_length")
            for x in ("key", "value")
        }
        _assume(file, sizes)
        file.keys[_PRE] = "glm4"
    elif written_as == "gemma3":
        _gemma3(file)
    elif written_as.startswith("lfm2") and "token_embd_norm.weight" not in file.tensors:
        _rename_tensors(file, {"^output_norm": "token_embd_norm"})
        file.keys[_PRE] = "lfm2"


def _mend_vocabulary(file: File) -> None:
    if file.architecture == "gemma4" and file.get("tokenizer.ggml.model", "") == "llama":
        file.keys["tokenizer.ggml.model"] = "gemma4"
    if file.architecture.startswith("gemma3") and "token_embd.weight" in file.tensors:
        # The tokens that stand for images may have no embedding.
        rows = file.shape("token_embd.weight")[0]
        for key in (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")):
            file.keys[key] = file.get(key, [])[:rows]
    if file.get(_PRE, "") in ("", "default") and file.get("tokenizer.ggml.model", "") == "gpt2":
        known = (pre for start, pre in _SPLITTING.items() if file.architecture.startswith(start))
        is_llama3 = "<|start_header_id|>" in file.get("tokenizer.ggml.tokens")
        file.keys[_PRE] = next(known, "llama-bpe" if is_llama3 else "default")


def translate(file: File) -> File | None:
    """Changes `file` in memory. Returns its vision tower, if it holds one."""
    if (written_as := file.architecture) == "clip":
        return None
    file.architecture = _ARCHITECTURES.get(written_as, written_as)
    _rename_keys(file, f"{written_as}.", f"{file.architecture}.")
    _mend_model(file, written_as)
    for old, new in _KEYS.items():
        if file.whole_key(old) in file.keys:
            _assume(file, {new: file.get(old)})
    if file.architecture.startswith("qwen3vl"):
        _assume(file, {".rope.dimension_sections": [24, 20, 20]})
    tower = _tower(file) if any(name.startswith("v.") for name in file.tensors) else None
    file.tensors = {n: x for n, x in file.tensors.items() if not n.startswith(_NOT_TEXT)}
    _rename_tensors(file, _TENSORS)
    _mend_vocabulary(file)
    return tower
