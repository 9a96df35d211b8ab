"""How much memory to clear for a model, and what context it will get, before it loads."""

import functools
from argparse import Namespace

from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.usage.usage_lib import UsageContext

from hw_plugin import Refusal
from hw_plugin.config.units import size
from hw_plugin.features import speculation
from hw_plugin.formats.gguf import locate
from hw_plugin.worker import kv_cache

from .. import forecast

# What a server's processes hold besides what they share with the fork server.
_PROCESS_BYTES = 200 << 20
# Others are unloaded to give a model this much context. It takes more only if that is free.
_TOKENS = 32768
# For whole blocks, and a hybrid's recurrent states.
_CACHE_MARGIN, _LEAST_CACHE = 1.25, 128 << 20


def fit(config: VllmConfig, budget: int | None) -> int:
    """Returns the bytes needed. Under a budget, it also holds the KV cache to its part of them."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    workers = parallel.world_size_across_dp
    weights = forecast.weight_bytes(model) * parallel.data_parallel_size
    fixed = weights + (workers + 1) * _PROCESS_BYTES + workers * kv_cache.step_bytes(config)
    if budget and fixed > budget:
        raise Refusal(f"It needs {size(fixed)}, which is more than --memory-gib allows.")
    if model.attn_type == "encoder_only":
        return fixed
    if asked := kv_cache.asked_for(config):
        return fixed + workers * asked[0]
    one_request = forecast.cache_bytes(config, min(model.max_model_len, _TOKENS))
    each = max(int(one_request * _CACHE_MARGIN), _LEAST_CACHE)
    if budget:
        each = cache.kv_cache_memory_bytes = min(each, (budget - fixed) // workers)
        if isinstance(config.additional_config, dict):
            config.additional_config[speculation.NO_COPY] = True
    return fixed + workers * each


def context(flags: Namespace, budget: int | None) -> int | None:
    """Returns the context in tokens, or None if it would take a download of weights to tell."""
    flags.model = flags.model_tag
    if locate.needs_download(flags.model):
        return None
    options = AsyncEngineArgs.from_cli_args(flags)
    config = options.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if budget:
        fit(config, budget)
    if (asked := kv_cache.asked_for(config)) and config.model_config.original_max_model_len == -1:
        per_request = functools.partial(forecast.cache_bytes, config)
        return kv_cache.longest_that_fits(config, per_request, asked[0])
    return config.model_config.max_model_len
