"""Llama 1 to 3, Mistral, Mixtral, SmolLM."""

from typing import Any

import transformers as hf

from hw_plugin.formats.gguf import layout, names, rope, tokenizer, vision
from hw_plugin.formats.gguf.architecture import Architecture, Ollama, Tower
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, expert_sizes, layer_count, named

TITLE = "Llama 1 to 3, Mistral, Mixtral, SmolLM"


def _llama(file: File, config: Config) -> Config:
    if experts := expert_sizes(file, "num_local_experts", "intermediate_size"):
        return named("mixtral", "MixtralForCausalLM") | experts
    return named("llama", "LlamaForCausalLM") | {"mlp_bias": file.has("ffn_down.bias")}


def _mistral3(file: File, config: Config) -> Config:
    found = named("mistral", "MistralForCausalLM") | {"sliding_window": None}
    if beta := file.get(".attention.temperature_scale", 0):
        context = rope.original_context(file)
        found["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": context}
    return found


def _smollm3(file: File, config: Config) -> Config:
    turns = file.get(".attention.rope_pattern", [(n + 1) % 4 for n in range(layer_count(file))])
    return named("smollm3", "SmolLM3ForCausalLM") | {"no_rope_layers": [int(x > 0) for x in turns]}


def _idefics3(file: File, tower: File, text: Config) -> tuple[Config, Any]:
    encoder, factor = vision.siglip(tower), vision.key(tower, "projector.scale_factor")
    tile = encoder["image_size"]
    images = hf.Idefics3ImageProcessor(
        size={"longest_edge": vision.key(tower, "preproc_image_size", 4 * tile)},
        max_image_size={"longest_edge": tile},
        **vision.pixels(tower),
    )
    tokens, length = tokenizer.build(file), (tile // encoder["patch_size"] // factor) ** 2
    processor = hf.Idefics3Processor(images, tokens, length, tokens.chat_template)
    more = {"scale_factor": factor, "image_token_id": tokens.convert_tokens_to_ids("<image>")}
    return vision.whole("idefics3", "Idefics3", text, encoder, pad_token_id=None, **more), processor


_STEPS = layout.split_qkv, layout.unpair_halves
_IDEFICS3 = Tower(
    "idefics3",
    _idefics3,
    "model.text_model.",
    "model.vision_model",
    vision.SIGLIP | table("mm.model.fc=model.connector.modality_projection.proj"),
)
ARCHITECTURES = {
    "llama": Architecture(_llama, names.MIXTRAL, _STEPS, tower=_IDEFICS3),
    "mistral3": Architecture(_mistral3, rearrange=_STEPS, ollama=Ollama(splitting="tekken")),
    "smollm3": Architecture(_smollm3, rearrange=_STEPS),
}
