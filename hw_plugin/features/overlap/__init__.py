"""Two-batch overlap: one half of a batch computes while the other waits for its all-reduce."""

from collections.abc import Iterator

from hw_plugin.config.features import Feature, Rule
from hw_plugin.config.vllm_types import VllmConfig


def _rules(config: VllmConfig) -> Iterator[Rule]:
    parallel, model = config.parallel_config, config.model_config
    yield parallel.num_ubatches != 2, "more than two microbatches", "Drop --ubatch-size"
    yield model and model.is_moe, "a mixture-of-experts model with --enable-dbo", "Drop that flag"
    ranked = parallel.tensor_parallel_size > 1 and parallel.data_parallel_size == 1
    schedule = parallel.dbo_schedule
    for hit, what in (
        (not ranked, "without tensor parallelism, or with data parallelism"),
        (ranked and schedule != "all-reduce-overlap", f"on the schedule {schedule}"),
        (parallel.pipeline_parallel_size > 1, "with pipeline parallelism"),
        (config.lora_config, "with LoRA"),
        (config.cache_config.kv_sharing_fast_prefill, "with --kv-sharing-fast-prefill"),
        # Some keep an image's features in buffers that are indexed by the whole batch.
        (model and model.is_multimodal_model, "on a multimodal model"),
        # An encoder's prompt cannot be cut.
        (model and model.runner_type == "pooling", "on a pooling model"),
    ):
        yield hit, f"two-batch overlap {what}", "Drop --enable-dbo"


OVERLAP = Feature(
    "two-batch overlap",
    lambda config: config.parallel_config.use_ubatching,
    relies_on=["vllm.v1.worker.ubatch_utils:check_ubatch_thresholds"],
    rules=_rules,
    needs="two_batch_overlap",
    lets_through="microbatching",
    worker=[f"{__name__}.worker:Overlap"],
)
