"""The utilities' counterparts on a worker, whose answers the engine core combines."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, cast

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from hw_plugin.config.model import TRAILER_BYTES
from hw_plugin.features.utilities.cost import AttentionCost, ExpertsCost, ModelCost
from hw_plugin.features.utilities.step_times import StepTimes
from hw_plugin.hooks.worker import Runner
from hw_plugin.host import Host
from hw_plugin.layers import experts, linear, memory
from hw_plugin.layers.recurrent import RecurrentLayer
from hw_plugin.native.machine import Limits, operand_type

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

    from hw_plugin.features.nixl.polling import PollingKVConnector


def get_latency(worker: Worker, first: int, count: int) -> list[tuple[float, float]]:
    times = cast(Runner, worker.model_runner).find(StepTimes)
    assert times
    return times.seconds(first, count)


def get_memory_usage(worker: Worker) -> tuple[int, int, int]:
    return *memory.held_by(worker), Host().peak_resident()


@functools.cache
def _limits(dtype: torch.dtype) -> tuple[float, float]:
    """Measures peak FLOP/s and bytes/s. Cached, as it stalls the engine for a second or two."""
    limits = Limits()
    return limits.arithmetic_peak(dtype), limits.read_rate()


def _attention_cost(layer: Any) -> AttentionCost:
    is_latent = hasattr(layer, "kv_lora_rank")
    value = layer.kv_lora_rank if is_latent else layer.head_size_v
    stored = layer.head_size if is_latent else layer.head_size + value
    dtype = layer.kv_cache.dtype if is_latent else layer.kv_cache_torch_dtype
    if dtype.itemsize == 1:
        stored += TRAILER_BYTES
    return {
        "flops": 2 * layer.num_heads * (layer.head_size + value),
        "bytes": layer.num_kv_heads * stored * dtype.itemsize,
        "window": layer.sliding_window or (layer.topk_buffer_width if is_latent else None),
    }


def _indexer_cost(indexer: Any) -> AttentionCost:
    size = indexer.head_dim
    held = size * indexer.k_cache.dtype.itemsize
    return {"flops": 2 * indexer.n_head * size, "bytes": held, "window": None}


def _experts_cost(layer: Any) -> ExpertsCost:
    each = (2 + layer.activation.is_gated) * layer.hidden_size
    matrices = layer.w2_weight.shape[0] * each * layer.intermediate_size_per_partition
    return {
        # Every data-parallel rank is taken to send as many tokens as this one has.
        "flops": 2 * matrices * layer.top_k * layer.moe_config.dp_size // layer.global_num_experts,
        "bytes": memory.bytes_of(layer.w13_weight) + memory.bytes_of(layer.w2_weight),
        "chance": layer.top_k / layer.global_num_experts,
    }


def _is_lookup(module: torch.nn.Module, is_pooling: bool) -> bool:
    """Whether it is a table that is only read by row. A model that generates may tie its head."""
    is_table = isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead)
    return isinstance(module, torch.nn.Embedding) or (is_table and is_pooling)


def get_hfu_info(worker: Worker) -> ModelCost:
    """Returns this worker's cost for text tokens, without any vision or audio encoder."""
    model: Any = worker.get_model()
    runner = worker.model_runner
    if hasattr(model, "get_language_model"):
        heads = [child for name, child in model.named_children() if name == "lm_head"]
        model = torch.nn.ModuleList([model.get_language_model(), *heads])
    layers: list[Any] = []
    tables: list[Any] = []
    mixtures, uncounted, latent = [], [], []
    states = [m for m in model.modules() if isinstance(m, RecurrentLayer)]
    counted = {part for layer in states for part in (layer, layer.conv1d)}
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, linear.PackedLinearMethod):
            layers.append(module.weight)
        elif isinstance(method, linear.PackedEmbeddingMethod):
            tables.append(module.weight)
        elif isinstance(method, experts.HwExpertsMethod):
            mixtures.append(_experts_cost(module))
        elif hasattr(module, "absorbed"):  # Latent attention, whose module is slow to import.
            latent.append(module)
            layers += module.absorbed
        elif not _is_lookup(module, runner.is_pooling_model) and module not in counted:
            uncounted += [name for p in module.parameters(recurse=False) if p.dim() > 1]
    # The LM head is the table with the whole vocabulary.
    samples = runner.is_last_pp_rank and not runner.is_pooling_model
    head = sorted(tables, key=torch.numel)[-1:] if samples else []
    every_layer = worker.compilation_config.static_forward_context.values()
    attention = [*latent, *(layer for layer in every_layer if isinstance(layer, Attention))]
    peak, read_rate = _limits(operand_type(runner.model_config))
    return {
        "layer_flops": 2 * sum(weight.numel() for weight in layers)
        + sum(layer.flops_per_token() for layer in states),
        "state_bytes": sum(state[0].nbytes for layer in states for state in layer.kv_cache),
        "head_flops": 2 * sum(weight.numel() for weight in head),
        "weight_bytes": sum(map(memory.bytes_of, layers + head)),
        "experts": mixtures,
        "attention": [_attention_cost(a) for a in attention]
        + [_indexer_cost(layer.indexer) for layer in latent if layer.indexer],
        "uncounted": uncounted,
        "peak_flops": peak,
        "peak_bytes_per_s": read_rate,
    }


def recapture_model(worker: Worker, prefill_tokens: int) -> tuple[int, bool]:
    """Recaptures the graphs, and returns their number and whether one covers the prefill."""
    if worker.parallel_config.data_parallel_size > 1:
        # A capture's dummy steps would meet the other ranks' real ones.
        raise ValueError("Ranks that run in lockstep cannot recapture. Restart them instead.")
    runner = cast(Runner, worker.model_runner)
    with runner.awake():
        runner.capture_model(prefill_tokens)
    graphs = runner.graphs
    if graphs is None:  # An encoder-only instance.
        return 0, False
    return len(graphs.all()), graphs.covers(prefill_tokens)


def response_remote_alloc_once(worker: Worker) -> tuple[list[str], list[str]]:
    held = cast("PollingKVConnector", worker.model_runner.kv_connector).poll()
    return list(held.finished_sending or ()), list(held.finished_recving or ())
