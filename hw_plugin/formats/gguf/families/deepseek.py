"""DeepSeek's architecture, with latent attention, which other families share."""

import functools

import torch

from hw_plugin.formats.gguf import names, tokenizer
from hw_plugin.formats.gguf.architecture import APPENDED_MTP, Architecture, Ollama
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, layer_count, named, routing

TITLE = "DeepSeek V2 to V3.2, Kimi K2, GLM-4.7-Flash, GLM-5"


def _deepseek2(file: File, config: Config) -> Config:
    # Files of GLM-4.7-Flash name no scoring, and only models that use the sigmoid have this bias.
    is_v3, rotary = file.has("exp_probs_b.bias"), file.get(".rope.dimension_count")
    found = routing(file, "sigmoid" if is_v3 else "softmax")
    version = 3 if is_v3 else 2
    by_groups = "group_limited_greedy" if found["n_group"] > 1 else "greedy"
    if beta := file.get(".attention.temperature_scale", 0):
        context = file.get(".attention.temperature_length")
        found["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": context}
    return (found | named(f"deepseek_v{version}", f"DeepseekV{version}ForCausalLM")) | {
        "head_dim": rotary,
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": file.get(".attention.q_lora_rank", None) or None,
        "kv_lora_rank": file.get(".attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": file.get(".attention.key_length_mla", config["head_dim"]) - rotary,
        "v_head_dim": file.get(".attention.value_length_mla", file.get(".attention.value_length")),
        "topk_method": "noaux_tc" if is_v3 else by_groups,
    }


def _deepseek32(file: File, config: Config) -> Config:
    indexer = {
        "index_n_heads": file.get(".attention.indexer.head_count"),
        "index_head_dim": file.get(".attention.indexer.key_length"),
        "index_topk": file.get(".attention.indexer.top_k"),
    }
    return _deepseek2(file, config) | named("deepseek_v32", "DeepseekV32ForCausalLM") | indexer


def _glm_dsa(file: File, config: Config) -> Config:
    layers = range(layer_count(file))
    # Early files do not say which layers choose keys. GLM-5.2, which brought a context of 2^20,
    # is the first in which not all of them do.
    shares = config["max_position_embeddings"] >= 1 << 20
    usual = [not shares or n < 2 or n % 4 == 2 for n in layers]
    chooses = file.get(".attention.indexer.types", usual)[: len(layers)]
    found = _deepseek32(file, config) | named("glm_moe_dsa", "GlmMoeDsaForCausalLM")
    return found | {"indexer_types": ["full" if own else "shared" for own in chooses]}


def _join_latent(layer: Layer, config: Config, file: File) -> None:
    if "attn_k_b.weight" in layer:
        halves = layer.pop("attn_k_b.weight").mT, layer.pop("attn_v_b.weight")
        layer["attn_kv_b.weight"] = torch.cat(halves, 1).flatten(0, 1)


def _mend(file: File, written_as: str) -> None:
    if written_as == "glm4moelite":
        size = file.get(".attention.key_length")
        file.assume({".attention.key_length_mla": size, ".attention.value_length_mla": size})
        file.keys[tokenizer.PRE] = "glm4"


_NAMES = names.SHARED_EXPERTS | table(
    "attn_q_a=self_attn.q_a_proj attn_q_b=self_attn.q_b_proj attn_kv_b=self_attn.kv_b_proj "
    "attn_kv_a_mqa=self_attn.kv_a_proj_with_mqa attn_q_a_norm=self_attn.q_a_layernorm "
    "attn_kv_a_norm=self_attn.kv_a_layernorm indexer.k_norm=self_attn.indexer.k_norm "
    "indexer.proj=self_attn.indexer.weights_proj indexer.attn_k=self_attn.indexer.wk "
    "indexer.attn_q_b=self_attn.indexer.wq_b"
)
_LATENT = functools.partial(
    Architecture, names=_NAMES, rearrange=[_join_latent], has_drafts=True, mtp=APPENDED_MTP
)
ARCHITECTURES = {
    "deepseek2": _LATENT(_deepseek2, ollama=Ollama("glm4moelite", mend=_mend)),
    "deepseek32": _LATENT(_deepseek32),
    "glm-dsa": _LATENT(_glm_dsa),
}
