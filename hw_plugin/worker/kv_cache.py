"""How big the KV cache is, and where it lives."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode
from vllm import envs

from hw_plugin import Refusal
from hw_plugin.config.model import dtype_of
from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.connectors.feature import offloaded_bytes
from hw_plugin.host import Memory
from hw_plugin.native import pages
from hw_plugin.worker import prompt_logprobs

GIB = 1 << 30
# Leaves room for a second default server, even one that starts at the same moment.
DEFAULT_SHARE = 0.25
# Of what is free, for a context that has to be shortened. The rest is for the server to grow into.
_SHORTENED_SHARE = 0.9


def step_bytes(config: VllmConfig) -> int:
    """An upper estimate of what the largest step needs, so that start-up need not run one."""
    model, scheduler = config.model_config, config.scheduler_config
    hidden = model.get_hidden_size()
    inner = getattr(model.hf_text_config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * hidden
    activations = (
        scheduler.max_num_batched_tokens * (3 * inner + 8 * hidden) * dtype_of(model).itemsize
    )
    if model.is_moe:  # Each choice of an expert has a row of results in float32.
        chosen = model.model_arch_config.num_experts_per_token or 8
        activations += scheduler.max_num_batched_tokens * chosen * hidden * 4
    # With log-probabilities, for a row of each request and a piece of one prompt, plus the
    # sampler's copy in float32.
    rows, per_logit = scheduler.max_num_seqs + prompt_logprobs.ROWS, prompt_logprobs.BYTES_PER_LOGIT
    return activations + (rows * per_logit + 4 * scheduler.max_num_seqs) * model.get_vocab_size()


def asked_for(config: VllmConfig) -> tuple[int, str] | None:
    cache = config.cache_config
    if cache.kv_cache_memory_bytes is not None:
        return cache.kv_cache_memory_bytes, "--kv-cache-memory-bytes"
    if envs.VLLM_CPU_KVCACHE_SPACE:
        return envs.VLLM_CPU_KVCACHE_SPACE * GIB, "VLLM_CPU_KVCACHE_SPACE"
    return None


def origin(config: VllmConfig) -> str:
    """Returns a phrase for the log that says which option sets the cache's size."""
    return _own_origin(config) + ", and offloading adds to it" * bool(offloaded_bytes(config))


def _own_origin(config: VllmConfig) -> str:
    if asked := asked_for(config):
        return f"set by {asked[1]}"
    if config.cache_config.gpu_memory_utilization is not None:
        return "--gpu-memory-utilization can only lower that, and --kv-cache-memory-bytes sets it"
    return "--kv-cache-memory-bytes sets it"


def longest_that_fits(config: VllmConfig, per_request: Callable[[int], int], room: int) -> int:
    lengths = range(1, config.model_config.max_model_len + 1)
    return bisect.bisect_right(lengths, room, key=per_request)


def size(
    config: VllmConfig, per_request: Callable[[int], int], per_block: int, memory: Memory
) -> int:
    """Returns the KV cache's size in bytes. `per_request(length)` gives one request's bytes."""
    room = memory.free - step_bytes(config)
    more = offloaded_bytes(config) // config.parallel_config.world_size
    if more > max(room, 0):
        raise Refusal(
            f"Offloading asks for {more / GIB:.2f} GiB of memory, and only "
            f"{max(room, 0) / GIB:.2f} GiB is free. Lower --kv-offloading-size, or set "
            "HW_PLUGIN_PROMPT_CACHE to use a disk."
        )
    return more + _own_size(config, per_request, per_block, memory.total, room - more)


def _own_size(
    config: VllmConfig, per_request: Callable[[int], int], per_block: int, total: int, room: int
) -> int:
    if asked := asked_for(config):
        wanted, option = asked
        if wanted <= 0:
            raise Refusal(f"{option} leaves no memory for the KV cache. Raise it, or drop it.")
        if wanted > room:
            raise Refusal(
                f"{option} asks for a KV cache of {wanted / GIB:.2f} GiB, and only "
                f"{max(room, 0) / GIB:.2f} GiB is free. Lower it, or drop it."
            )
        return wanted
    # vLLM keeps one block back.
    whole = per_request(config.model_config.max_model_len)
    least = whole + per_block
    most = whole * config.scheduler_config.max_num_seqs + per_block
    usual, remedy = int(room * DEFAULT_SHARE), "or free some memory"
    # Guides for GPUs give 0.9 whatever the model, so this only lowers the size.
    if (share := config.cache_config.gpu_memory_utilization) is not None:
        used = psutil.Process().memory_info().rss + step_bytes(config)
        if (allowed := int(share * total) - used) < room:
            room, remedy = allowed, "or raise --gpu-memory-utilization"
    if least <= room:
        return max(least, min(most, usual, room))
    shortened = int(room * _SHORTENED_SHARE)
    fitting = longest_that_fits(config, per_request, shortened - per_block)
    if fitting and config.model_config.original_max_model_len == -1:
        return shortened  # vLLM shortens the model's length to fit.
    advice = f"Pass --max-model-len {fitting} or less" if fitting else "Serve a smaller model"
    raise Refusal(
        f"One request of {config.model_config.max_model_len} tokens needs {least / GIB:.2f} GiB of "
        f"KV cache, and only {max(room, 0) / GIB:.2f} GiB is free. {advice}, {remedy}."
    )


class HugePages(TorchFunctionMode):
    """Moves the one big torch.zeros that vLLM makes for the cache onto huge pages.

    `block_bytes` is what one block takes in one layer. A block holds its KV heads in turn, so
    spreading each block over the threads gives each memory node its own heads. That takes all the
    memory at once. On one node, a page takes none until it is written.
    """

    def __init__(self, block_bytes: int = 0) -> None:
        super().__init__()
        self._block_bytes = block_bytes
        self.allocated: list[torch.Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.zeros or kwargs.get("dtype") != torch.int8:
            return func(*args, **kwargs)
        cache = pages.allocate(args[0]).view(torch.int8)
        if blocks := self._block_bytes and len(cache) // self._block_bytes:
            pages.spread(cache[: blocks * self._block_bytes], blocks)
        self.allocated.append(cache.view(torch.uint8))
        return cache
