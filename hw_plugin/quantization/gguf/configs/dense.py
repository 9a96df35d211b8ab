"""Architectures whose layers are attention and one MLP. Some also have a form with experts."""

from hw_plugin.quantization.gguf.configs import rope
from hw_plugin.quantization.gguf.configs.common import (
    Config,
    expert_sizes,
    layer_count,
    named,
    partly_rotary,
    present,
    sliding_layers,
    two_ropes,
)
from hw_plugin.quantization.gguf.container import File


def llama(file: File, config: Config) -> Config:
    if experts := expert_sizes(file, "num_local_experts", "intermediate_size"):
        return named("mixtral", "MixtralForCausalLM") | experts
    return named("llama", "LlamaForCausalLM") | {"mlp_bias": file.has("ffn_down.bias")}


def mistral3(file: File, config: Config) -> Config:
    found = named("mistral", "MistralForCausalLM") | {"sliding_window": None}
    if beta := file.get(".attention.temperature_scale", 0):
        context = rope.original_context(file)
        found["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": context}
    return found


def smollm3(file: File, config: Config) -> Config:
    turns = file.get(".attention.rope_pattern", [(n + 1) % 4 for n in range(layer_count(file))])
    return named("smollm3", "SmolLM3ForCausalLM") | {"no_rope_layers": [int(x > 0) for x in turns]}


def phi2(file: File, config: Config) -> Config:
    found = named("phi", "PhiForCausalLM") | partly_rotary(file, config)
    return found | {"hidden_act": "gelu_new"}


def phi3(file: File, config: Config) -> Config:
    found = named("phi3", "Phi3ForCausalLM") | partly_rotary(file, config)
    found |= present(file, original_max_position_embeddings=".rope.scaling.original_context_length")
    return found | {"sliding_window": file.get(".attention.sliding_window", 0) or None}


def glm4(file: File, config: Config) -> Config:
    found = named("glm4", "Glm4ForCausalLM") | partly_rotary(file, config)
    return found | {"partial_rotary_factor": found["rope_parameters"]["partial_rotary_factor"]}


def command_r(file: File, config: Config) -> Config:
    return named("cohere", "CohereForCausalLM") | {
        "logit_scale": file.get(".logit_scale", 0) or 1.0,
        "use_qk_norm": file.has("attn_q_norm.weight"),
    }


def cohere2(file: File, config: Config) -> Config:
    found = command_r(file, config) | named("cohere2", "Cohere2ForCausalLM")
    found |= sliding_layers(file, 4)
    # vLLM adds one to this model's window, and llama.cpp does not.
    return found | {"sliding_window": found["sliding_window"] - 1}


def ernie(file: File, config: Config) -> Config:
    return named("ernie4_5", "Ernie4_5ForCausalLM") | {"use_bias": config["attention_bias"]}


def olmo(file: File, config: Config) -> Config:
    clip = file.get(".attention.clamp_kqv", 0) or None
    return named("olmo", "OlmoForCausalLM") | {"clip_qkv": clip}


def olmo2(file: File, config: Config) -> Config:
    if not (windows := sliding_layers(file, 4))["sliding_window"]:
        return named("olmo2", "Olmo2ForCausalLM")
    full = config["rope_parameters"]
    return named("olmo3", "Olmo3ForCausalLM") | windows | two_ropes(file, full, full["rope_theta"])


def apertus(file: File, config: Config) -> Config:
    return named("apertus", "ApertusForCausalLM") | {"hidden_act": "xielu"}


def gpt2(file: File, config: Config) -> Config:
    del config["rope_parameters"]
    return named("gpt2", "GPT2LMHeadModel") | {
        "n_inner": config["intermediate_size"],
        "layer_norm_epsilon": config["layer_norm_eps"],
    }


def gpt_neox(file: File, config: Config) -> Config:
    found = named("gpt_neox", "GPTNeoXForCausalLM") | partly_rotary(file, config)
    return found | {"use_parallel_residual": file.get(".use_parallel_residual")}


def bloom(file: File, config: Config) -> Config:
    del config["rope_parameters"]
    return named("bloom", "BloomForCausalLM") | {"layer_norm_epsilon": config["layer_norm_eps"]}
