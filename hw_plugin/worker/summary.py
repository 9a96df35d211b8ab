"""The block of the log that says what a worker has chosen."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hw_plugin.config import features, settings
from hw_plugin.config.model import dtype_of, halves_weights
from hw_plugin.connectors.prompt_cache import feature as prompt_cache
from hw_plugin.native import library, threads
from hw_plugin.utilities.worker import get_memory_usage
from hw_plugin.worker import kv_cache

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu_worker import Worker

    from hw_plugin.host.layout import Layout
    from hw_plugin.step.lifecycle import Runner


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _cache(worker: Worker, held: int) -> str:
    if not held:
        return "none"
    when = "at once" if threads.node_count() > 1 else "as it fills"
    return f"{size(held)} ({held:,} bytes), taken {when}; {kv_cache.origin(worker.vllm_config)}"


def parsers(config: VllmConfig) -> dict[str, str]:
    more = config.additional_config
    return more.get(features.PARSERS, {}) if isinstance(more, dict) else {}


def of(worker: Worker, runner: Runner, layout: Layout) -> str:
    model, batch, graphs = worker.model_config, worker.scheduler_config, runner.graphs
    weights, cache, _ = get_memory_usage(worker)
    dtype = str(dtype_of(model)).removeprefix("torch.")
    stored = model.quantization or ("float16" if halves_weights(model) else dtype)
    steps = f"up to {batch.max_num_seqs} requests and {batch.max_num_batched_tokens:,} tokens"
    bounded = model.runner_type == "generate" and features.hijack_works("bounded_prefill")
    if bounded and batch.enable_chunked_prefill and (seconds := settings.prefill_seconds()):
        steps += f", with {seconds:g} s of prefill beside a stream"
    lines = {
        "kernels": f"{library.chosen_isa()}, {layout}",
        "weights": f"{size(weights)} of {stored}, computing in {dtype}",
        "context": f"{model.max_model_len:,} tokens; --max-model-len sets it",
        "KV cache": _cache(worker, cache),
        "steps": f"{steps}; {'replayed' if graphs and graphs.all() else 'eager'}",
    }
    if saved := prompt_cache.options(worker.vllm_config):
        cap = size(saved["max_bytes"]) if saved["max_bytes"] else "half of the disk's room"
        lines["prompts"] = f"kept in {saved['root_dir']}, up to {cap}"
    lines |= parsers(worker.vllm_config)
    return "\n".join(["vllm-hw-plugin has chosen:", *(f"  {k:<9} {v}" for k, v in lines.items())])
