"""Cohere's Command models."""

from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.settings import Config, named, sliding_layers

TITLE = "Cohere"


def _command_r(file: File, config: Config) -> Config:
    return named("cohere", "CohereForCausalLM") | {
        "logit_scale": file.get(".logit_scale", 0) or 1.0,
        "use_qk_norm": file.has("attn_q_norm.weight"),
    }


def _cohere2(file: File, config: Config) -> Config:
    found = _command_r(file, config) | named("cohere2", "Cohere2ForCausalLM")
    found |= sliding_layers(file, 4)
    # vLLM adds one to this model's window, and llama.cpp does not.
    return found | {"sliding_window": found["sliding_window"] - 1}


ARCHITECTURES = {"command-r": Architecture(_command_r), "cohere2": Architecture(_cohere2)}
