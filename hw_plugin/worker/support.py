"""Gathers every feature's refusals, and checks a configuration against those that it uses.

Nothing here changes the configuration.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hw_plugin.config import releases
from hw_plugin.config.features import Feature, Rule, refuse
from hw_plugin.config.upstream import members
from hw_plugin.connectors.encoder.feature import EC_CONNECTORS, ENCODER_ONLY
from hw_plugin.connectors.feature import KV_CONNECTORS
from hw_plugin.connectors.lmcache.feature import LMCACHE
from hw_plugin.connectors.nixl.feature import NIXL
from hw_plugin.layers.feature import (
    EXPERTS,
    LATENT_ATTENTION,
    LORA,
    MODELS,
    RECURRENT,
    check_attention,
    check_loaded,
    dtype_rule,
)
from hw_plugin.parallel.feature import OVERLAP, RANKS
from hw_plugin.quantization.feature import (
    ON_LOADING,
    PUBLISHED,
    check_checkpoint,
    check_model_name,
    check_quantization,
)
from hw_plugin.speculation.feature import SPECULATION

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig

__all__ = [
    "FEATURES",
    "PLATFORM",
    "check_attention",
    "check_checkpoint",
    "check_config",
    "check_dtype",
    "check_loaded",
    "check_model_name",
    "check_quantization",
]


def _unimplemented(config: VllmConfig) -> Iterator[Rule]:
    """Features of vLLM's for which the plugin has no code at all."""
    model, offload = config.model_config, config.offload_config
    for hit, name, flag in (
        (model and model.quantization_config, "--quantization-config", "that flag"),
        (model and model.enable_sleep_mode, "sleep mode", "--enable-sleep-mode"),
        (model and model.enable_prompt_embeds, "prompt embeddings", "--enable-prompt-embeds"),
        (model and model.logits_processors, "custom logits processors", "--logits-processors"),
        (config.cache_config.kv_offloading_size, "KV offloading", "--kv-offloading-size"),
        (config.weight_transfer_config, "weight transfer", "--weight-transfer-config"),
        (config.watermark_config, "watermarking", "--watermark-config"),
        (config.attention_config.backend, "another attention backend", "--attention-backend"),
        (config.compilation_config.mode, "torch.compile", "`mode` from --compilation-config"),
        (offload.uva.cpu_offload_gb, "weight offloading", "--cpu-offload-gb"),
        (offload.prefetch.offload_group_size, "weight offloading", "--offload-group-size"),
    ):
        yield hit, name, f"Drop {flag}"
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "0")
    yield not space.strip().isdecimal(), f"VLLM_CPU_KVCACHE_SPACE={space!r}", "Give whole GiB"


_CPU = "vllm.v1.worker.cpu"
# What every engine uses. An override whose original has gone would silently never be called.
PLATFORM = Feature(
    "the platform",
    lambda config: True,
    relies_on=[
        "hw_plugin.worker.worker",
        "hw_plugin.layers.attention",
        "hw_plugin.layers.ir_ops",
        "hw_plugin.serving.request_limits",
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
            "structured_outputs_worker execute_model_state",
        ),
        *members(f"{_CPU}.sampler:CPUSampler", "sample apply_sampling_params add_request"),
        *members(
            f"{_CPU}.logprob:CPUPromptLogprobsWorker",
            "compute_prompt_logprobs compute_prompt_token_id_logprobs token_id_scores "
            "in_progress_prompt_logprobs",
        ),
        *members(
            f"{_CPU}.model_states.interface:ModelState", "prepare_inputs prepare_inputs_embeds"
        ),
        f"{_CPU}.encoder_runner:EncoderRunner.execute_mm_encoder",
        "vllm.model_executor.models.interfaces:SupportsMultiModal._tower_model_names",
        f"{_CPU}.pooling_runner:PoolingRunner.pool",
    ],
    rules=_unimplemented,
)
FEATURES = (
    *(MODELS, EXPERTS, RECURRENT, LATENT_ATTENTION, LORA),
    *(ON_LOADING, PUBLISHED, PLATFORM, RANKS, OVERLAP, SPECULATION),
    *(KV_CONNECTORS, NIXL, LMCACHE, EC_CONNECTORS, ENCODER_ONLY),
)


def check_config(config: VllmConfig) -> None:
    used = [feature for feature in FEATURES if feature.in_use(config)]
    refuse(rule for feature in used for rule in feature.rules(config))
    # Checking the platform imports the worker, which takes seconds. The worker checks it anyway.
    tested = releases.is_tested()
    checked = [feature for feature in used if feature is not PLATFORM or not tested]
    refuse(rule for feature in checked for rule in feature.drift_rules())
    if not tested:
        releases.warn_of_untested()


def check_dtype(dtype: torch.dtype) -> None:
    refuse([dtype_rule(dtype)])
