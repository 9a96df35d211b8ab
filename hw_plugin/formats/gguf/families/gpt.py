"""GPT-2, GPT-NeoX, BLOOM."""

from hw_plugin.formats.gguf import layout
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, named, partly_rotary

TITLE = "GPT-2, GPT-NeoX, BLOOM"


def _gpt2(file: File, config: Config) -> Config:
    del config["rope_parameters"]
    return named("gpt2", "GPT2LMHeadModel") | {
        "n_inner": config["intermediate_size"],
        "layer_norm_epsilon": config["layer_norm_eps"],
    }


def _gpt_neox(file: File, config: Config) -> Config:
    found = named("gpt_neox", "GPTNeoXForCausalLM") | partly_rotary(file, config)
    return found | {"use_parallel_residual": file.get(".use_parallel_residual")}


def _bloom(file: File, config: Config) -> Config:
    del config["rope_parameters"]
    return named("bloom", "BloomForCausalLM") | {"layer_norm_epsilon": config["layer_norm_eps"]}


def _transpose(layer: Layer, config: Config, file: File) -> None:
    """Transposes each matrix to [inputs, outputs], as GPT-2 stores it."""
    layer.update({name: tensor.mT for name, tensor in layer.items() if tensor.dim() == 2})


def _group_by_head(layer: Layer, config: Config, file: File) -> None:
    """Puts one head's query, key and value together, and then the next head's."""
    sizes = 3, config["num_attention_heads"], config["head_dim"]
    layout.change(layer, "attn_qkv", lambda rows: layout.regroup(rows, sizes))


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

ARCHITECTURES = {
    "gpt2": Architecture(_gpt2, _GPT2, [_transpose]),
    "gptneox": Architecture(_gpt_neox, _GPT_NEOX, [_group_by_head]),
    "bloom": Architecture(_bloom, _BLOOM, [_group_by_head]),
}
