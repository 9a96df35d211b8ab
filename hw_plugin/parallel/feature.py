"""Which layouts of ranks can run, and what they rely on in vLLM."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hw_plugin.config.features import Feature, Rule, needs_hijack, uses_hijack

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def _rank_rules(config: VllmConfig) -> Iterator[Rule]:
    parallel = config.parallel_config
    on_ray = parallel.data_parallel_backend == "ray"
    yield on_ray, "data parallelism on Ray", "Drop --data-parallel-backend"
    if parallel.use_ray:
        yield needs_hijack("on Ray", "ray_executor")
    if parallel.data_parallel_size > 1:
        yield uses_hijack("data parallelism", "dp_rank_routing")
    if parallel.world_size > 1:
        yield uses_hijack("several ranks", "unread_replies")
    if parallel.nnodes > 1:
        yield uses_hijack("several hosts", "remote_replies")
    yield (
        config.model_config and config.model_config.is_moe and parallel.use_sequence_parallel_moe,
        "expert parallelism over both tensor- and data-parallel ranks",
        "Drop --enable-expert-parallel",
    )


def _overlap_rules(config: VllmConfig) -> Iterator[Rule]:
    parallel, model = config.parallel_config, config.model_config
    yield needs_hijack("two-batch overlap", "two_batch_overlap")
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


def _has_ranks(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    on_ray = parallel.use_ray or parallel.data_parallel_backend == "ray"
    return parallel.world_size_across_dp > 1 or on_ray


RANKS = Feature(
    "several ranks", _has_ranks, relies_on=["hw_plugin.parallel.communicator"], rules=_rank_rules
)
OVERLAP = Feature(
    "two-batch overlap",
    lambda config: config.parallel_config.use_ubatching,
    relies_on=["vllm.v1.worker.ubatch_utils:check_ubatch_thresholds"],
    rules=_overlap_rules,
)
