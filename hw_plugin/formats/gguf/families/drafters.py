"""EAGLE-3 and DFlash, which draft for a model of any family from its inner layers' states."""

from typing import Any

import torch
from torch import Tensor

from hw_plugin.formats.gguf import layout
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import VOCABULARY_MAP, table
from hw_plugin.formats.gguf.settings import Config, named, partly_rotary, present, sliding_layers

TITLE = "EAGLE-3 and DFlash, as [drafters](speculation.md#choosing-a-method)"


def _shared(file: File, config: Config) -> Config:
    layers, head = file.get(".target_layers"), file.tensors.get("output.weight")
    return {
        "eagle_aux_hidden_state_layer_ids": layers,
        "num_aux_hidden_states": len(layers),
        "target_hidden_size": file.get(".target_hidden_size", config["hidden_size"]),
        "draft_vocab_size": file.shape("output.weight")[0] if head else config["vocab_size"],
        "tie_word_embeddings": False,
    }


def _eagle3(file: File, config: Config) -> Config:
    norms = present(
        file, norm_before_residual=".norm_before_residual", norm_before_fc=".norm_before_fc"
    )
    return named("llama", "LlamaForCausalLMEagle3") | _shared(file, config) | norms


def _dflash(file: File, config: Config) -> Config:
    own = present(
        file,
        block_size=".block_size",
        causal=".attention.causal",
        attention_value_scale=".attention.value_scale",
        input_embedding_scale=".embedding_scale",
        output_multiplier=".logit_scale",
        final_logit_softcapping=".final_logit_softcapping",
    )
    own["mask_token_id"] = file.get("tokenizer.ggml.mask_token_id")
    own["attention_sink_bias"] = file.has("attn_sinks.weight")
    found = named("qwen3", "DFlashDraftModel") | _shared(file, config) | {"dflash_config": own}
    window = sliding_layers(file, 0) | {"use_sliding_window": True}
    return found | partly_rotary(file, config) | (window if window["sliding_window"] else {})


def _vocabulary_map(file: File, config: Config) -> dict[str, Tensor]:
    if VOCABULARY_MAP not in file.tensors or config["draft_vocab_size"] == config["vocab_size"]:
        return {}
    tokens = torch.tensor(file.tensors[VOCABULARY_MAP].data)
    return {"d2t": tokens - torch.arange(len(tokens))}  # A checkpoint holds each one's distance.


def _drafter(method: str, names: str, **more: Any) -> Architecture:
    shared = table("blk=layers token_embd=embed_tokens output_norm=norm fc=fc")
    return Architecture(
        names=shared | table(names),
        set_aside=lambda file: [VOCABULARY_MAP],
        more_weights=_vocabulary_map,
        drafts_by=method,
        **more,
    )


ARCHITECTURES = {
    "eagle3": _drafter(
        "eagle3",
        "attn_norm_2=hidden_norm enc.output_norm=input_norm",
        describe=_eagle3,
        rearrange=(layout.split_qkv, layout.unpair_halves),
    ),
    "dflash": _drafter(
        "dflash",
        "enc.output_norm=hidden_norm attn_sinks.weight=self_attn.attention_sink_bias",
        describe=_dflash,
    ),
}
