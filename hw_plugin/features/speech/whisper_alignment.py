"""Where Whisper's decoder looks in the audio for each token of a known text.

vLLM's attention keeps no weights. So this takes the text through the decoder's layers once more,
with no cache, and works out those of the few heads that are known to follow the speech.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank

from hw_plugin.config.vllm_types import ModelConfig
from hw_plugin.graph.eager import Lowered
from hw_plugin.native import ops

_SMOOTHED_FRAMES = 7


def alignment_heads(config: ModelConfig) -> list[tuple[int, int]]:
    """Returns the checkpoint's (layer, head) pairs, or else, as Whisper does, the upper layers'."""
    sizes = config.hf_config
    upper = range(sizes.decoder_layers // 2, sizes.decoder_layers)
    every = [(layer, head) for layer in upper for head in range(sizes.decoder_attention_heads)]
    named = config.try_get_generation_config().get("alignment_heads") or ()
    # A distilled checkpoint may still name its teacher's.
    return [(layer, head) for layer, head in named if layer < sizes.decoder_layers] or every


def _project(layer: Any, x: Tensor) -> Tensor:
    return layer(x)[0]  # The second is a bias that has already been added.


def _cross_attention(
    decoder: Any, tokens: Tensor, audio: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each layer's scaled queries and its keys, as [tokens or frames, heads, size]."""
    hidden = decoder.embed_tokens(tokens) + decoder.embed_positions(torch.arange(len(tokens)))
    starts = torch.tensor([0, len(tokens)]), torch.tensor([0, len(audio)])
    for layer in decoder.layers:
        own, cross, size = layer.self_attn, layer.encoder_attn, layer.self_attn.head_dim
        qkv = _project(own.qkv_proj, layer.self_attn_layer_norm(hidden)).view(
            len(tokens), 3, -1, size
        )
        query, key, value = qkv.permute(1, 2, 0, 3).float()
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + _project(own.out_proj, mixed.transpose(0, 1).flatten(1).to(hidden.dtype))
        query = _project(cross.q_proj, layer.encoder_attn_layer_norm(hidden)).view(
            len(tokens), -1, size
        )
        key, value = _project(cross.kv_proj, audio).view(len(audio), 2, -1, size).unbind(1)
        yield query.float() * size**-0.5, key.float()
        mixed = ops.packed_attention(query, key, value, *starts, size**-0.5)
        hidden = hidden + _project(cross.out_proj, mixed.flatten(1))
        widened = _project(layer.mlp.fc1, layer.final_layer_norm(hidden))
        hidden = hidden + _project(layer.mlp.fc2, layer.mlp.activation_fn(widened))


def _sharpened(weights: Tensor) -> Tensor:
    """Standardises each frame's weights over the tokens, then median-filters them over time."""
    standard = (weights - weights.mean(0)) / weights.std(0, correction=0).clamp(min=1e-12)
    padded = nn.functional.pad(standard, (_SMOOTHED_FRAMES // 2,) * 2, mode="replicate")
    return padded.unfold(1, _SMOOTHED_FRAMES, 1).median(-1).values


@torch.inference_mode()
def scores(
    model: Any, heads: list[tuple[int, int]], mel: bytes, tokens: list[int], frames: int
) -> bytes:
    """Returns the scores as float32 bytes, [tokens, frames], summed over this rank's heads."""
    features = torch.frombuffer(bytearray(mel), dtype=torch.float32)
    with Lowered():
        (audio,) = model.embed_multimodal(
            input_features=features.view(1, model.config.num_mel_bins, -1)
        )
    total = torch.zeros(len(tokens), frames)
    layers = _cross_attention(model.model.decoder, torch.tensor(tokens), audio)
    for number, (query, key) in zip(range(max(heads)[0] + 1), layers, strict=False):
        first = get_tensor_model_parallel_rank() * query.shape[1]
        for head in range(query.shape[1]):
            if (number, first + head) in heads:
                total += _sharpened((query[:, head] @ key[:frames, head].T).softmax(-1))
    return total.numpy().tobytes()
