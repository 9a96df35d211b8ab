"""Which layouts of ranks can run, and what they rely on in vLLM."""

from collections.abc import Iterator

from hw_plugin.config.features import Feature, Rule, needs_hijack, uses_hijack
from hw_plugin.config.vllm_types import VllmConfig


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


def _has_ranks(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    on_ray = parallel.use_ray or parallel.data_parallel_backend == "ray"
    return parallel.world_size_across_dp > 1 or on_ray


RANKS = Feature(
    "several ranks", _has_ranks, relies_on=["hw_plugin.parallel.communicator"], rules=_rank_rules
)
