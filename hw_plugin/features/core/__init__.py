"""What every engine has: its ties to vLLM, and the preparation of a loaded model."""

import os
from collections.abc import Iterator

from hw_plugin.config.features import Feature, Rule
from hw_plugin.config.upstream import members
from hw_plugin.config.vllm_types import VllmConfig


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


LOGITS_PROCESSORS = Feature(
    "custom logits processors",
    lambda config: config.model_config and config.model_config.logits_processors,
    relies_on=[f"{_CPU}.sampler:CPUSampler.logits_processors"],
    needs="logits_processors",
    lets_through="custom logits processors",
)
PACKING = Feature("packed weights", worker=[f"{__name__}.worker:PackedLayers"])
TOWERS = Feature("vision and audio encoders", worker=[f"{__name__}.worker:Towers"])
GRAPHS = Feature("graph replay", worker=[f"{__name__}.worker:Graphs"])
