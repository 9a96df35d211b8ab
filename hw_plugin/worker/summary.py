"""The block of the log that says what a worker has chosen."""

from vllm.config import VllmConfig
from vllm.v1.worker.gpu_worker import Worker

from hw_plugin.config import features, settings
from hw_plugin.config.model import dtype_of, halves_weights
from hw_plugin.config.units import size
from hw_plugin.hooks.worker import Runner
from hw_plugin.host.layout import Layout
from hw_plugin.layers import memory
from hw_plugin.native import library, threads
from hw_plugin.worker import kv_cache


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
    weights, cache = memory.held_by(worker)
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
    for hooks in runner.hooks:
        lines |= hooks.summary()
    lines |= parsers(worker.vllm_config)
    return "\n".join(["vllm-hw-plugin has chosen:", *(f"  {k:<9} {v}" for k, v in lines.items())])
