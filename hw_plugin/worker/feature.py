"""What every engine relies on in vLLM, and the refusals of the runner's own options."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hw_plugin.config.features import Feature, Rule, needs_hijack
from hw_plugin.config.upstream import members
from hw_plugin.connectors.lmcache.feature import LMCACHE

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def _unimplemented(config: VllmConfig) -> Iterator[Rule]:
    """Yields the refusals of vLLM features that the plugin does not implement."""
    model = config.model_config
    for hit, name, flag in (
        (model and model.quantization_config, "--quantization-config", "that flag"),
        (config.weight_transfer_config, "weight transfer", "--weight-transfer-config"),
        (config.watermark_config, "watermarking", "--watermark-config"),
    ):
        yield hit, name, f"Drop {flag}"
    yield (
        os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip() != "0",
        "vLLM's Rust front end, which has none of our checks of keys and requests",
        "Unset VLLM_USE_RUST_FRONTEND",
    )
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "0")
    yield not space.strip().isdecimal(), f"VLLM_CPU_KVCACHE_SPACE={space!r}", "Give whole GiB"


_CPU, _LOADERS = "vllm.v1.worker.cpu", "vllm.model_executor.model_loader"
# What every engine uses. An override whose original has gone would silently never be called.
PLATFORM = Feature(
    "the platform",
    lambda config: True,
    relies_on=[
        "hw_plugin.worker.worker",
        "hw_plugin.engine.scheduler",
        "hw_plugin.layers.attention",
        "hw_plugin.layers.ir_ops",
        "hw_plugin.api.request_limits",
        "hw_plugin.weights.loader",
        f"{_LOADERS}.base_loader:BaseModelLoader.load_weights",
        f"{_LOADERS}.default_loader:DefaultModelLoader.track_weights_loading",
        "vllm.compilation.decorators:_support_torch_compile",
        *members("vllm.platforms.interface:Platform", "_enum validate_request"),
        *members(
            "vllm.v1.worker.gpu_worker:Worker",
            "init_device _maybe_get_memory_pool_context determine_available_memory "
            "compile_or_warm_up_model execute_model sample_tokens",
        ),
        *members(
            f"{_CPU}.standalone_model_runner:StandaloneCPUModelRunner",
            "_dummy_run _dummy_pooler_run _dummy_sampler_run _set_active_loras add_requests "
            "update_pp_decode_requests gather_batch_req_state prepare_inputs sample pool "
            "get_kv_cache_layer_configs reload_weights prompt_logprobs_worker "
            "structured_outputs_worker execute_model_state prepare_attn",
        ),
        *members(f"{_CPU}.sampler:CPUSampler", "sample apply_sampling_params add_request"),
        *members(
            f"{_CPU}.logprob:CPUPromptLogprobsWorker",
            "compute_prompt_logprobs compute_prompt_token_id_logprobs token_id_scores "
            "in_progress_prompt_logprobs",
        ),
        *members(
            f"{_CPU}.model_states.interface:ModelState",
            "prepare_inputs prepare_inputs_embeds execute_mm_encoder",
        ),
        f"{_CPU}.encoder_runner:EncoderRunner.execute_mm_encoder",
        "vllm.model_executor.models.interfaces:SupportsMultiModal._tower_model_names",
        *members(f"{_CPU}.pooling_runner:PoolingRunner", "pool supported_tasks"),
    ],
    rules=_unimplemented,
)


def _prompt_embeds_rules(config: VllmConfig) -> Iterator[Rule]:
    name, drop = "prompt embeddings", "Drop --enable-prompt-embeds"
    yield needs_hijack(name, "prompt_embeds")
    model = config.model_config
    # These read a token's id for more than its embedding, and vLLM would give them none.
    yield model.attn_type == "encoder_only", f"{name} with an encoder-only model", drop
    per_layer = getattr(model.hf_text_config, "hidden_size_per_layer_input", 0)
    yield per_layer, f"{name} with a model that has embeddings for each layer", drop
    # Its keys are made from a prompt's tokens, and such a prompt has none.
    yield LMCACHE.in_use(config), f"{name} with LMCache", drop
    yield config.ec_transfer_config, f"{name} with an encoder connector", drop


PROMPT_EMBEDS = Feature(
    "prompt embeddings",
    lambda config: config.model_config and config.model_config.enable_prompt_embeds,
    relies_on=[f"{_CPU}.standalone_model_runner:StandaloneCPUModelRunner.uses_inputs_embeds"],
    rules=_prompt_embeds_rules,
)
LOGITS_PROCESSORS = Feature(
    "custom logits processors",
    lambda config: config.model_config and config.model_config.logits_processors,
    relies_on=[f"{_CPU}.sampler:CPUSampler.logits_processors"],
    rules=lambda config: [needs_hijack("custom logits processors", "logits_processors")],
)
TRANSFORMERS_BACK_END = Feature(
    "the check of a model that transformers implements",
    lambda config: config.model_config and config.model_config.using_transformers_backend(),
    relies_on=[
        "transformers.masking_utils:AttentionMaskInterface._global_mapping",
        "transformers.models.mixtral.modeling_mixtral:MixtralExperts._apply_gate",
    ],
)
