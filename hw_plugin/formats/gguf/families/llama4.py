"""Llama 4."""

from hw_plugin.formats.gguf import layout, names
from hw_plugin.formats.gguf.architecture import Architecture, Ollama
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, expert_sizes, layer_count, named

TITLE = "Llama 4"


def _llama4(file: File, config: Config) -> Config:
    """Returns Llama 4's settings, most of which have no key. A window of 0 means plain RoPE."""
    count, is_chunked = layer_count(file), file.get(".attention.sliding_window", None) != 0
    turns = [not is_chunked or (n + 1) % 4 > 0 for n in range(count)]
    sizes = expert_sizes(file, "num_local_experts", "intermediate_size")
    return (named("llama4_text", "Llama4ForCausalLM") | {"num_local_experts": 0} | sizes) | {
        "intermediate_size_mlp": config["intermediate_size"],
        "interleave_moe_layer_step": file.get(".interleave_moe_layer_step"),
        "no_rope_layers": [*map(int, file.get(".attention.rope_pattern", turns))],
        "attention_chunk_size": file.get(".attention.chunk_size", 8192) if is_chunked else None,
        "use_qk_norm": file.get(".use_qk_norm", sizes.get("num_local_experts") != 128),
        "attn_temperature_tuning": is_chunked,
    }


_LLAMA4 = (
    names.FEED_FORWARD
    | table(
        "ffn_gate_inp=feed_forward.router ffn_down_exps.weight=feed_forward.experts.down_proj "
        "ffn_gate_up_exps.weight=feed_forward.experts.gate_up_proj"
    )
    | {f"ffn_{x}_shexp": f"feed_forward.shared_expert.{x}_proj" for x in ("gate", "up", "down")}
)

_STEPS = layout.split_qkv, layout.join_gates, layout.transpose_experts
ARCHITECTURES = {
    "llama4": Architecture(_llama4, _LLAMA4, _STEPS, ollama=Ollama(splitting="llama4"))
}
