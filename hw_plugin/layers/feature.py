"""Which models our layers can run, and what they rely on in vLLM."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import torch

from hw_plugin.config import releases
from hw_plugin.config.features import Feature, Rule, needs_hijack, refuse, uses_hijack
from hw_plugin.config.model import EIGHT_BITS, chosen_key_count, is_recurrent
from hw_plugin.config.upstream import members
from hw_plugin.native.library import FLOAT_TYPES
from hw_plugin.native.ops import MAX_HEAD_SIZE

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

OTHER_MODEL = "Choose a family that docs/support.md lists"


def dtype_rule(dtype: torch.dtype) -> Rule:
    remedy = "Set --dtype to bfloat16, float16 or float32"
    return dtype not in FLOAT_TYPES, f"models in {dtype}", remedy


def _transformers_rules(model: ModelConfig) -> Iterator[Rule]:
    """Yields refusals for unknown models that vLLM hands to transformers as if text decoders."""
    import transformers

    name = next(iter(model.architectures), model.hf_config.model_type)
    kind = getattr(transformers, name, None)
    if model.hf_config.is_encoder_decoder:
        yield True, f"{name}, which has an encoder and a decoder for text", OTHER_MODEL
    elif kind and kind.main_input_name != "input_ids" and not model.is_multimodal_model:
        yield True, f"{name}, which takes {kind.main_input_name} and no text", OTHER_MODEL
    elif kind and model.runner_type == "generate" and not kind.can_generate():
        remedy = "Pass --runner pooling to serve its embeddings"
        yield True, f"{name} as a generator, since it has no head for that", remedy


def _model_rules(config: VllmConfig) -> Iterator[Rule]:
    model = config.model_config
    yield model.is_diffusion, f"diffusion models ({model.architecture})", OTHER_MODEL
    # vLLM does not know that a family is recurrent if it leaves that family to transformers.
    kinds = {*(getattr(model.hf_text_config, "layer_types", None) or ())}
    yield (
        model.using_transformers_backend() and kinds & {"linear_attention", "mamba", "conv"},
        f"the recurrent layers of {model.hf_config.model_type} as transformers implements them",
        "Drop --model-impl" if model.model_impl == "transformers" else OTHER_MODEL,
    )
    if model.using_transformers_backend():
        yield from _transformers_rules(model)
    cache_dtype = config.cache_config.cache_dtype
    yield (
        cache_dtype not in ("auto", str(model.dtype).removeprefix("torch."), *EIGHT_BITS),
        f"a KV cache in {cache_dtype} for a model in {model.dtype}",
        "Drop --kv-cache-dtype, or set it to fp8 or int8_per_token_head",
    )
    yield dtype_rule(cast(torch.dtype, model.dtype))


def _lora_rules(config: VllmConfig) -> Iterator[Rule]:
    if config.model_config and config.model_config.is_moe:
        name = "LoRA on a mixture of experts"
        yield needs_hijack(name, "expert_lora")
        # Its experts take other ranks' tokens, whose adapters this rank may not hold.
        lockstep = config.parallel_config.data_parallel_size > 1
        yield lockstep, f"{name} with data parallelism", "Start a server for each rank"
        sharded = config.lora_config and config.lora_config.fully_sharded_loras
        yield sharded, f"{name} with --fully-sharded-loras", "Drop that flag"
    # Its projection of keys and values is folded into others, where an adapter would be lost.
    latent = config.model_config and config.model_config.use_mla
    yield latent, "latent attention with --enable-lora", "Merge the adapter first"
    yield uses_hijack("LoRA", "lost_adapters")
    yield uses_hijack("LoRA", "lora_preload")


def check_loaded(model: nn.Module, config: VllmConfig, has_tower: bool) -> None:
    """Refuses what shows only once the model has been built."""
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    from hw_plugin.layers.recurrent import RecurrentLayer

    name = config.model_config.architecture
    stateful = (module for module in model.modules() if isinstance(module, MambaBase))
    unknown = {type(layer).__name__ for layer in stateful if not isinstance(layer, RecurrentLayer)}
    # These call vLLM's Triton kernel themselves.
    own_experts = {type(module).__name__ for module in model.modules()} & {"NomicMoE", "MiniCPMMoE"}
    # vLLM would look up the adapter of such an encoder's rows by the indices of the text's tokens.
    shares_indices = config.model_config.is_encoder_decoder or (
        has_tower and not hasattr(model, "get_mm_mapping")
    )
    refuse(
        [
            *((True, f"the recurrent layer {kind} of {name}", OTHER_MODEL) for kind in unknown),
            (own_experts, f"the experts of {name}", "Choose a dense model of that family"),
            (config.lora_config and shares_indices, f"LoRA on {name}", "Merge the adapter first"),
        ]
    )


def check_attention(layer: AttentionSelectorConfig) -> None:
    """Refuses kinds of attention that we lack. Called as vLLM builds each attention layer."""
    from vllm.config import get_current_vllm_config

    is_indexed = layer.use_sparse and chosen_key_count(get_current_vllm_config().model_config)
    too_wide = f"a head size of {layer.head_size} (over {MAX_HEAD_SIZE})"
    kinds = (
        (layer.head_size > MAX_HEAD_SIZE, too_wide),
        (layer.attn_type == "decoder" and layer.use_non_causal, "a non-causal decoder"),
        (layer.attn_type == "encoder", "a text encoder for cross-attention"),
        ((layer.use_sparse and not is_indexed) or layer.use_rswa, "this kind of sparse attention"),
    )
    refuse((hit, name, OTHER_MODEL) for hit, name in kinds)


MODELS = Feature("this model", lambda config: config.model_config, rules=_model_rules)
EXPERTS = Feature(
    "mixtures of experts",
    lambda config: config.model_config and config.model_config.is_moe,
    relies_on=members(
        "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner",
        "_forward_entry _forward_impl _sequence_parallel_context",
    ),
)
_MAMBA = "vllm.model_executor.layers.mamba"
RECURRENT = Feature(
    "recurrent layers",
    lambda config: is_recurrent(config.model_config),
    relies_on=[
        *members(f"{_MAMBA}.abstract:MambaBase", "get_attn_backend get_cache_checkpoint_alignment"),
        f"{_MAMBA}.mamba_mixer2:MambaMixer2.{releases.MAMBA2_PROJECTION}",
    ],
    rules=lambda config: [(config.cache_config.use_replayssm, "ReplaySSM", "Drop --use-replayssm")],
)
JAMBA = Feature(
    "Jamba",
    lambda config: config.model_config and config.model_config.architecture == "JambaForCausalLM",
    relies_on=["vllm.model_executor.models.llama:LlamaAttention._init_rotary_emb"],
)
LATENT_ATTENTION = Feature(
    "latent attention",
    lambda config: config.model_config and config.model_config.use_mla,
    relies_on=["hw_plugin.layers.latent_attention"],
)
SPARSE_ATTENTION = Feature(
    "sparse attention",
    lambda config: chosen_key_count(config.model_config),
    relies_on=[
        "hw_plugin.layers.sparse_attention",
        *members("vllm.model_executor.models.deepseek_v2:Indexer", "k_cache k_norm topk_tokens"),
    ],
)
LORA = Feature(
    "LoRA",
    lambda config: config.lora_config,
    relies_on=members(
        "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU",
        "_update_base_metadata _token_lora_indices _sampler_indices update_metadata add_shrink "
        "add_expand add_lora_embedding add_lora_linear add_lora_logits",
    ),
    rules=_lora_rules,
)
