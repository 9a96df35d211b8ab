"""vLLM's DFlash drafter, with the keys and values of its context computed on our kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM, DFlashQwen3Model

from hw_plugin.native import ops

ARCHITECTURE = "DFlashDraftModel"
_USUAL_BLOCK_SIZE = 16


class _Layers(DFlashQwen3Model):
    embedding_scale = 1.0

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return super().embed_input_ids(input_ids) * self.embedding_scale


class DFlash(DFlashQwen3ForCausalLM):
    model_cls = _Layers
    model: Any

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        target = vllm_config.model_config.hf_text_config
        own = vars(self.config) | (getattr(self.config, "dflash_config", None) or {})
        self.block_size = own.get("block_size") or _USUAL_BLOCK_SIZE
        # It was trained on the target's embeddings, and Gemma's are scaled.
        usual = target.hidden_size**0.5 if target.model_type.startswith("gemma") else 1.0
        self.model.embedding_scale = own.get("input_embedding_scale") or usual
        self.logits_processor.scale *= own.get("output_multiplier") or 1.0
        self.logits_processor.soft_cap = own.get("final_logit_softcapping") or None
        for layer in self.model.layers:
            layer.self_attn.attn.impl.is_causal = layer.self_attn.causal

    def process_weights_after_loading(self) -> None:
        """Does nothing. vLLM would copy weights here for a GPU's kernels."""

    def store_context(self, features: Tensor, positions: Tensor, slots: Sequence[Tensor]) -> None:
        """Stores the KV of tokens that the target has read. `slots` has their places by layer."""
        hidden = self.model.hidden_norm(self.combine_hidden_states(features))
        for layer, places in zip(self.model.layers, slots, strict=True):
            own, shape = layer.self_attn, (len(hidden), -1, layer.self_attn.head_dim)
            weight, bias = own.qkv_proj.weight, own.qkv_proj.bias
            both = weight.some_outputs(hidden, own.q_size, len(weight), hidden.dtype)
            key, value = (both if bias is None else both + bias[own.q_size :]).chunk(2, 1)
            key, _ = own.rotary_emb(positions, own.k_norm(key.view(shape)).flatten(1), None)
            value = value * own.v_scale if own.v_scale else value
            ops.write_kv(own.attn.kv_cache, key.view(shape), value.view(shape), places)
