"""The utilities, on the engine core. They run between steps."""

from typing import cast

from hw_plugin.config.vllm_types import EngineCore, Scheduler
from hw_plugin.connectors.feature import has_peers
from hw_plugin.features.utilities import cost
from hw_plugin.features.utilities.calls import at_most
from hw_plugin.features.utilities.steps import StepLog
from hw_plugin.features.utilities.unchunked import Unchunked
from hw_plugin.hooks.policy import running_policy
from hw_plugin.utilities.results import (
    HfuInfo,
    Latency,
    MemoryUsage,
    Recaptured,
    Scheduling,
    Transfers,
)


def get_latency(core: EngineCore) -> Latency:
    log = running_policy(core, StepLog)
    steps, log.is_measuring = list(log.finished), False
    first = steps[0].number if steps else 0
    by_step = list(zip(*core.collective_rpc("get_latency", args=(first, len(steps))), strict=True))
    return {
        "step_s": [step.end - step.start for step in steps],
        "forward_s": [max(forward for forward, _ in workers) for workers in by_step],
        "encoder_s": [max(encoder for _, encoder in workers) for workers in by_step],
        "tokens": [step.prefill_tokens + step.decode_tokens for step in steps],
        "dropped": log.dropped,
    }


def get_memory_usage(core: EngineCore) -> MemoryUsage:
    weights, cache, peak = map(sum, zip(*core.collective_rpc("get_memory_usage"), strict=True))
    pool = cast(Scheduler, core.scheduler).kv_cache_manager.block_pool
    return {
        "weights_bytes": weights,
        "kv_cache_bytes": cache,
        "peak_bytes": peak,
        "num_blocks": pool.num_gpu_blocks,
        "free_blocks": pool.get_num_free_blocks(),
    }


def get_hfu_info(core: EngineCore, batch: int, input_len: int, output_len: int) -> HfuInfo:
    config, log = core.vllm_config, running_policy(core, StepLog)
    at_most("batch", batch, config.scheduler_config.max_num_seqs, "max_num_seqs")
    length = input_len + output_len
    at_most("input_len + output_len", length, config.model_config.max_model_len, "max_model_len")
    steps, log.is_measuring = [] if log.dropped else list(log.finished), False
    return cost.hfu_info(core.collective_rpc("get_hfu_info"), steps, batch, input_len, output_len)


def recapture_model(
    core: EngineCore, prefill_graph: bool, batch_size: int, input_len: int
) -> Recaptured:
    model, scheduling = core.vllm_config.model_config, core.vllm_config.scheduler_config
    if model.enforce_eager:
        raise ValueError("This engine has no graphs. Start it without --enforce-eager.")
    at_most("batch_size", batch_size, scheduling.max_num_seqs, "max_num_seqs")
    at_most("input_len", input_len, model.max_model_len, "max_model_len")
    tokens = batch_size * input_len if prefill_graph else 0
    budget = scheduling.max_num_batched_tokens
    at_most("batch_size * input_len", tokens, budget, "max_num_batched_tokens")
    graphs, covered = zip(*core.collective_rpc("recapture_model", args=(tokens,)), strict=True)
    return {"graphs": min(graphs), "prefill_graph": all(covered)}


def init_metric(core: EngineCore, use_unchunk_sched: bool, min_prefill_batch: int) -> Scheduling:
    most = core.vllm_config.scheduler_config.max_num_seqs
    at_most("min_prefill_batch", min_prefill_batch, most, "max_num_seqs")
    log = running_policy(core, StepLog)
    log.clear()
    log.is_measuring = True
    running_policy(core, Unchunked).switch(min_prefill_batch if use_unchunk_sched else None)
    return {"use_unchunk_sched": use_unchunk_sched, "min_prefill_batch": min_prefill_batch}


def response_remote_alloc_once(core: EngineCore) -> Transfers:
    turns: list[tuple[list[str], list[str]]] = (
        core.collective_rpc("response_remote_alloc_once") if has_peers(core.vllm_config) else []
    )
    return {
        "finished_sending": sorted({id_ for sent, _ in turns for id_ in sent}),
        "finished_recving": sorted({id_ for _, received in turns for id_ in received}),
    }
