"""Reads a file that Ollama's converter wrote as if llama.cpp's had written it.

Ollama has its own names for some architectures, keys and tensors, leaves out what its engine
assumed, and keeps a vision tower in the model's file. Any other file passes through unchanged.
"""

import copy

from hw_plugin.formats.gguf import families
from hw_plugin.formats.gguf.architecture import Architecture, Ollama
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import NOT_TEXT, table
from hw_plugin.formats.gguf.tokenizer import PRE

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


def _rename_keys(file: File, old: str, new: str) -> None:
    file.keys = {
        new + key.removeprefix(old) if key.startswith(old) else key: value
        for key, value in file.keys.items()
    }


def _tower(file: File, architecture: Architecture) -> File:
    """Returns the vision tower as an mmproj file. `vision.misfit` rejects one we cannot run."""
    tower, own = copy.copy(file), architecture.ollama.pixels and architecture.tower
    tower.tensors = {n: x for n, x in file.tensors.items() if n.startswith(("v.", "mm."))}
    _rename_keys(tower, f"{file.architecture}.vision.", "clip.vision.")
    stacked = file.get(".vision.deepstack_visual_indexes", [])
    numbered = {rf"deepstack_merger\.{n}\.": f"deepstack.{at}." for n, at in enumerate(stacked)}
    tower.rename_tensors(_TOWER_TENSORS | numbered)
    mean, deviation = architecture.ollama.pixels or (None, None)
    vision = {
        "projector_type": own.projector if own else file.architecture,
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
    tower.assume({f"clip.vision.{key}": value for key, value in vision.items()})
    return tower


def _assume_splitting(file: File, ollama: Ollama) -> None:
    if file.get(PRE, "") in ("", "default") and file.get("tokenizer.ggml.model", "") == "gpt2":
        is_llama3 = "<|start_header_id|>" in file.get("tokenizer.ggml.tokens")
        file.keys[PRE] = ollama.splitting or ("llama-bpe" if is_llama3 else "default")


def translate(file: File) -> File | None:
    """Converts `file` in memory to llama.cpp's conventions. Returns its vision tower, if any."""
    written_as, known = file.architecture, families.architectures()
    own = (name for name, each in known.items() if each.ollama.name == written_as)
    file.architecture = next(own, written_as)
    architecture = families.of(file)
    _rename_keys(file, f"{written_as}.", f"{file.architecture}.")
    for old, new in _KEYS.items():
        if file.whole_key(old) in file.keys:
            file.assume({new: file.get(old)})
    architecture.ollama.mend(file, written_as)
    has_tower = any(name.startswith("v.") for name in file.tensors)
    tower = _tower(file, architecture) if has_tower else None
    file.tensors = {n: x for n, x in file.tensors.items() if not n.startswith(NOT_TEXT)}
    file.rename_tensors(_TENSORS)
    _assume_splitting(file, architecture.ollama)
    return tower
