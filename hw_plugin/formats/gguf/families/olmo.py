"""OLMo 1 to 3, OLMoE."""

from hw_plugin.formats.gguf import layout
from hw_plugin.formats.gguf.architecture import Architecture, Ollama
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, expert_sizes, named, sliding_layers, two_ropes

TITLE = "OLMo 1 to 3, OLMoE"


def _olmo(file: File, config: Config) -> Config:
    clip = file.get(".attention.clamp_kqv", 0) or None
    return named("olmo", "OlmoForCausalLM") | {"clip_qkv": clip}


def _olmo2(file: File, config: Config) -> Config:
    if not (windows := sliding_layers(file, 4))["sliding_window"]:
        return named("olmo2", "Olmo2ForCausalLM")
    full = config["rope_parameters"]
    return named("olmo3", "Olmo3ForCausalLM") | windows | two_ropes(file, full, full["rope_theta"])


def _olmoe(file: File, config: Config) -> Config:
    found = named("olmoe", "OlmoeForCausalLM") | {"norm_topk_prob": False}
    return found | expert_sizes(file, "num_experts", "intermediate_size")


_NAMES = table("post_ffw_norm=post_feedforward_layernorm")
ARCHITECTURES = {
    "olmo": Architecture(_olmo, rearrange=(layout.split_qkv, layout.unpair_halves)),
    "olmo2": Architecture(_olmo2, _NAMES, ollama=Ollama("olmo3")),
    "olmoe": Architecture(_olmoe),
}
