"""Says whether a `vllm serve` command will run, in how much memory, and about how fast.

It reads the model's configuration and the headers of its files, and loads no weight.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hw_plugin import Refusal
from hw_plugin.config.model import (
    TRAILER_BYTES,
    chosen_key_count,
    dtype_of,
    halves_weights,
    has_eight_bits,
    is_recurrent,
)
from hw_plugin.config.units import size
from hw_plugin.config.vllm_types import ModelConfig, VllmConfig
from hw_plugin.connectors.feature import offloaded_bytes
from hw_plugin.features import speculation
from hw_plugin.features.speculation import own_head
from hw_plugin.formats import GGUF
from hw_plugin.host import Host, Memory, claims, layout
from hw_plugin.native import compression, machine, threads
from hw_plugin.startup import adapters, mistakes
from hw_plugin.worker import kv_cache

_COPY_BYTES = 0.54  # For each weight, in the 4-bit copy that drafts.
# What Python, torch and vLLM hold in the API server, and add in each worker.
_SERVER_BYTES, _WORKER_BYTES = 1000 << 20, 400 << 20
# For each weight, with its share of the scales.
_QUANTIZED_BYTES = {"hw_int8": 1.06, "hw_int4": 0.61}
# The shares of the machine's limits that `hw-plugin bench` typically finds, and what a step
# spends besides on attention, barriers and Python.
_BANDWIDTH_SHARE, _ARITHMETIC_SHARE, _STEP_SECONDS = 0.8, 0.6, 0.003
# Likewise for attention, of the arithmetic peak.
_PREFILL_ATTENTION_SHARE, _DECODE_ATTENTION_SHARE = 0.8, 0.5
# About the first request of a coding agent.
_LONG_PROMPT = 16384


class Weight(NamedTuple):
    name: str
    shape: Sequence[int]
    values: int
    stored: int


def configure(model: str, flags: Sequence[str]) -> VllmConfig:
    """Returns the config that `vllm serve` would build, or raises Refusal with its error."""
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(
        FlexibleArgumentParser(prog="vllm serve", usage="vllm serve MODEL ...")
    )
    arguments = parser.parse_args(list(flags))
    arguments.model = model
    mistakes.check_exists(model)
    try:
        validate_parsed_serve_args(arguments)
        adapters.check_flags(arguments)
        options = AsyncEngineArgs.from_cli_args(arguments)
        return options.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except (ValueError, OSError, TypeError) as error:
        raise Refusal(mistakes.explain(error, model) or str(error)) from error


def weights_of(model: ModelConfig) -> Iterator[Weight]:
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    if model.quantization == GGUF:
        from hw_plugin.formats.gguf import codebooks
        from hw_plugin.formats.gguf.container import File

        tensors = File(Path(model.hf_config.quantization_config["file"])).tensors
        expands = codebooks.should_expand(tensors.values())
        for name, tensor in tensors.items():
            shape = [*map(int, tensor.shape)][::-1]
            yield Weight(name, shape, math.prod(shape), codebooks.held_bytes(tensor, expands))
        return
    headers = get_safetensors_params_metadata(model.model, revision=model.revision)
    for name, found in headers.items():
        if name == "__metadata__":
            continue
        start, end = found["data_offsets"]
        # Published formats pack 4-bit codes into these two types.
        values = math.prod(found["shape"]) * {"I32": 8, "U8": 2}.get(found["dtype"], 1)
        yield Weight(name, found["shape"], values, end - start)


def _held(weight: Weight, model: ModelConfig) -> float:
    if model.quantization:
        return min(
            weight.stored, weight.values * _QUANTIZED_BYTES.get(model.quantization, math.inf)
        )
    dtype = dtype_of(model)
    packs = str(dtype) == "torch.bfloat16" and model.runner_type == "generate"
    packs &= compression.is_wanted()
    return weight.values * (1.5 if packs else 2 if halves_weights(model) else dtype.itemsize)


def weight_bytes(model: ModelConfig) -> int:
    return int(sum(_held(weight, model) for weight in weights_of(model)))


def _share_used(weight: Weight, model: ModelConfig, has_head: bool) -> float:
    """Returns the fraction of a weight that one token uses."""
    experts = model.get_num_experts() if model.is_moe else 0
    is_stack = len(weight.shape) >= 3 and weight.shape[0] == experts
    if experts and (is_stack or ".experts." in weight.name):
        return (model.model_arch_config.num_experts_per_token or experts) / experts
    is_table = any(word in weight.name for word in ("embed", "token_embd", "wte"))
    return 0 if is_table and (has_head or model.runner_type != "generate") else 1


def _layer_kinds(model: ModelConfig) -> list[str]:
    text = model.hf_text_config
    if kinds := getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None):
        return kinds
    # A window that names no layers applies to all, and there may be none.
    kind = "mamba" if model.attn_type == "attention_free" else "sliding_attention"
    return [kind] * model.model_arch_config.total_num_hidden_layers


def _windows(model: ModelConfig) -> dict[int, float]:
    """Returns the most keys that a query sees, for each layer of attention by its index."""
    window, chunk = model.get_sliding_window(), model.attention_chunk_size
    return {
        layer: {"sliding_attention": window, "chunked_attention": chunk}.get(kind) or math.inf
        for layer, kind in enumerate(_layer_kinds(model))
        if re.search("(?<!linear_)attention|hybrid", kind)
    }


def _indexer(model: ModelConfig, layer: int) -> tuple[int, int]:
    """Returns the heads of a layer's indexer and their size, or zeros if it has none."""
    text = model.hf_text_config
    kinds = getattr(text, "indexer_types", None)
    has_own = chosen_key_count(model) and (not kinds or kinds[layer] == "full")
    return (text.index_n_heads, text.index_head_dim) if has_own else (0, 0)


def _token_bytes(config: VllmConfig, layer: int) -> int:
    """Returns the bytes that one token takes in one layer's caches."""
    model = config.model_config
    return _kv_bytes(config, layer) + _indexer(model, layer)[1] * dtype_of(model).itemsize


def _kv_bytes(config: VllmConfig, layer: int) -> int:
    model, arch = config.model_config, config.model_config.model_arch_config[layer]
    heads, width = (1, 1) if model.use_mla else (arch.total_num_kv_heads, 2)
    width *= arch.head_size
    return heads * (
        width + TRAILER_BYTES if has_eight_bits(config) else width * dtype_of(model).itemsize
    )


def cache_bytes(config: VllmConfig, length: int) -> int:
    """Returns the bytes of KV cache that one request of this length needs on one rank."""
    if config.model_config.attn_type == "encoder_only":
        return 0
    model, step = config.model_config, config.scheduler_config.max_num_batched_tokens
    # Gemma's last layers read the cache of earlier ones.
    sharing = getattr(model.hf_text_config, "num_kv_shared_layers", None) or 0
    total = sum(
        min(window + step, length) * _token_bytes(config, layer)
        for layer, window in _windows(model).items()
        if layer < len(_layer_kinds(model)) - sharing
    )
    return int(total) // config.parallel_config.world_size


def _state_bytes(config: VllmConfig) -> int:
    """Returns the size of one request's recurrent states, on one rank."""
    from vllm.model_executor.model_loader import get_model_cls

    model = config.model_config
    kind: Any = get_model_cls(model) if is_recurrent(model) else None
    if not hasattr(kind, "get_mamba_state_shape_from_config"):
        return 0
    shapes = kind.get_mamba_state_shape_from_config(config)
    types = kind.get_mamba_state_dtype_from_config(config)
    each = sum(math.prod(shape) * t.itemsize for shape, t in zip(shapes, types, strict=True))
    recurrent = sum(bool(re.search("mamba|linear|conv|hybrid", k)) for k in _layer_kinds(model))
    return each * recurrent // config.parallel_config.pipeline_parallel_size


def check_cache(config: VllmConfig) -> None:
    """Raises Refusal if a KV cache of the size that the user has set cannot hold one request.

    Where layers differ, vLLM pads them to one size, and may need a little more than this finds.
    """
    from hw_plugin.layers.attention import HwAttentionBackend

    model, cache = config.model_config, config.cache_config
    preferred = HwAttentionBackend.get_preferred_block_size(cache.block_size)
    block = cache.block_size if cache.user_specified_block_size else preferred
    groups: Counter[float] = Counter()
    for layer, window in _windows(model).items():
        groups[window] += block * _token_bytes(config, layer) // config.parallel_config.world_size
    # vLLM keeps one block back, in one group of layers of the same kind.
    spare = min(groups.values(), default=0)
    if cache.num_gpu_blocks_override and len(groups) == 1 and not is_recurrent(model):
        room = cache.num_gpu_blocks_override * spare
    elif asked := kv_cache.asked_for(config):
        room = asked[0] + offloaded_bytes(config) // config.parallel_config.world_size
    else:
        return
    if model.attn_type == "encoder_only" or config.is_mm_encoder_only:
        return
    fitting = kv_cache.longest_that_fits(
        config,
        lambda length: cache_bytes(config, math.ceil(length / block) * block),
        room - spare - _state_bytes(config),
    )
    # With no --max-model-len, vLLM shortens the context to fit.
    if fitting < (1 if model.original_max_model_len == -1 else model.max_model_len):
        raise Refusal(mistakes.of_small_cache(model.max_model_len, fitting))


def _memory(config: VllmConfig, weights: float) -> Iterator[tuple[str, str]]:
    parallel = config.parallel_config
    engines = max(parallel.data_parallel_size_local, 1)
    workers = engines * parallel.local_world_size
    weights *= workers / parallel.world_size
    idle, host = weights + _SERVER_BYTES + workers * _WORKER_BYTES, Host().memory(claims.unused(""))
    if idle > host.free:
        raise Refusal(
            f"It needs about {size(idle)} before any request, and {size(host.free)} is free. "
            "Pass --quantization hw_int4, serve a quantized copy, or free some memory."
        )
    yield "needs", f"about {size(idle)} when idle, with {size(weights)} of weights"
    per_request = functools.partial(cache_bytes, config)
    if per_request(1):
        left = Memory(host.total // workers, int(host.free - idle) // workers)
        cache = kv_cache.size(config, per_request, 0, left)
        length = kv_cache.longest_that_fits(config, per_request, cache)
        requests = engines * cache // per_request(max(length, 1))
        yield "", f"up to {size(cache * workers)} more of KV cache: {requests} x {length:,} tokens"
    yield "", f"up to {size(kv_cache.step_bytes(config) * workers)} more in the largest step"


def _drafts(config: VllmConfig, values: float) -> Iterator[tuple[str, str]]:
    """Yields where drafts will come from. One token uses `values` weights."""
    copies = speculation.may_copy_weights(config) and not config.model_config.quantization
    copied = values * _COPY_BYTES if copies and 2 * values >= speculation.LEAST_COPIED_BYTES else 0
    if config.model_config.runner_type == "generate":
        head = own_head.describe(found) if (found := own_head.find(config)) else None
        yield "drafts", speculation.describe(config, head, int(copied))
        if copied and not head:
            yield "", "the copy is made only if that much memory is free beside the KV cache"


def _roughly(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"


def _passes_over_keys(config: VllmConfig, length: int) -> Iterator[tuple[float, int, int]]:
    """Yields the keys that a token at `length` reads, and the FLOPs and bytes of each key."""
    model, arch = config.model_config, config.model_config.model_arch_config
    for layer, window in _windows(model).items():
        keys = min(window, length, chosen_key_count(model) or length)
        yield keys, 4 * arch.total_num_attention_heads * arch.head_size, _kv_bytes(config, layer)
        heads, width = _indexer(model, layer)
        yield length, 2 * heads * width, width * dtype_of(model).itemsize


def _speed(config: VllmConfig, values: float, read: float) -> Iterator[tuple[str, str]]:
    """Yields the speed estimates. One token uses `values` weights, which take `read` bytes."""
    model = config.model_config
    threads.start(layout.plan(Host()))
    limits = machine.Limits()
    prefill = 2 * values / (_ARITHMETIC_SHARE * limits.arithmetic_peak(machine.operand_type(model)))
    text = f"about {_roughly(1 / prefill)} tokens a second of prompt"
    if model.runner_type != "generate":
        yield "speed", text
        return
    read_rate = _BANDWIDTH_SHARE * limits.read_rate()
    decode = read / read_rate + _STEP_SECONDS
    yield "speed", f"{text}, and {_roughly(1 / decode)} of one answer"

    length = min(_LONG_PROMPT, model.max_model_len)
    peak, wait = limits.arithmetic_peak(dtype_of(model)), length * prefill
    for keys, flops, held in _passes_over_keys(config, length):
        wait += keys * (length - keys / 2) * flops / peak / _PREFILL_ATTENTION_SHARE
        decode += keys * max(held / read_rate, flops / peak / _DECODE_ATTENTION_SHARE)
    time = f"{_roughly(wait)} s" if wait < 100 else f"{_roughly(wait / 60)} minutes"
    then = f"{_roughly(1 / decode)} tokens a second after it"
    yield "", f"about {time} for a prompt of {length:,} tokens, and {then}"


def of(config: VllmConfig) -> tuple[int, list[tuple[str, str]]]:
    """Returns the loaded weights' bytes and labelled lines, or raises Refusal if it won't fit."""
    model = config.model_config
    check_cache(config)
    if not (weights := list(weights_of(model))):
        return 0, [("needs", "unknown: the model has no safetensors or GGUF files to measure")]
    has_head = any(weight.name in ("lm_head.weight", "output.weight") for weight in weights)
    used = [(weight, _share_used(weight, model, has_head)) for weight in weights]
    held = sum(_held(weight, model) for weight in weights)
    lines = list(_memory(config, held))
    values = sum(weight.values * share for weight, share in used)
    read = sum(_held(weight, model) * share for weight, share in used)
    return int(held), [*lines, *_drafts(config, values), *_speed(config, values, read)]
