"""LMCache's copies against memcpy, and a restored prompt's first token against a cold one's."""

from __future__ import annotations

import argparse
import ctypes
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from vllm import LLM, SamplingParams
from vllm.config import ModelConfig

from hw_plugin.host import Host
from hw_plugin.native import pages

from .report import OURS, Result, rounds

if TYPE_CHECKING:
    from vllm.inputs import TokensPrompt

_PROMPT, _CHUNK, _BLOCK = 2048, 256, 32
# Far more than a processor's caches hold.
_COPIED_BYTES = 800 << 20


def _seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _copies(model: Any, count: int, result: Result) -> None:
    from lmcache.v1.memory_management import MemoryFormat

    from hw_plugin.connectors.lmcache.kv_copy import HwPagedConnector

    layers, heads = model.get_total_num_hidden_layers(), model.get_total_num_kv_heads()
    shape = layers, 2, _CHUNK, heads, model.get_head_size()
    connector = HwPagedConnector(SimpleNamespace(kv_shape=shape, kv_dtype=model.dtype), "HND")
    size = torch.Size(shape).numel() * model.dtype.itemsize
    chunks, threads = max(1, _COPIED_BYTES // size), Host().threads()
    paged, flat = (pages.allocate(chunks * size).fill_(1).view(model.dtype) for _ in range(2))
    caches = paged.view(layers, -1, heads, _BLOCK, 2 * shape[-1]).unbind()
    about = SimpleNamespace(fmt=MemoryFormat.KV_2LTD)
    views = flat.view(chunks, *connector.get_shape(_CHUNK))
    buffers = [SimpleNamespace(tensor=view, metadata=about) for view in views]
    slots = (torch.randperm(len(caches[0]))[:, None] * _BLOCK + torch.arange(_BLOCK)).flatten()
    starts = range(0, len(slots), _CHUNK)
    spans = buffers, starts, [start + _CHUNK for start in starts]
    copies = {"restore": connector.batched_to_gpu, "store": connector.batched_from_gpu}

    def memcpy(chunk: int) -> None:
        ctypes.memmove(flat.data_ptr() + chunk * size, paged.data_ptr() + chunk * size, size)

    with ThreadPoolExecutor(threads) as pool:
        for _, label in rounds(count, copies):
            for name, copy in (
                (OURS, lambda: copies[label](*spans, kvcaches=caches, slot_mapping=slots)),  # noqa: B023
                ("memcpy", lambda: list(map(memcpy, range(chunks)))),
                ("memcpy on every thread", lambda: list(pool.map(memcpy, range(chunks)))),
            ):
                result.add(label, "GB/s", name, chunks * size / _seconds(copy) / 1e9)


def measure(arguments: argparse.Namespace) -> Result:
    os.environ.setdefault("LMCACHE_TRACK_USAGE", "false")
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "WARNING")
    model, result = ModelConfig(arguments.model, dtype=arguments.dtype), Result()
    _copies(model, arguments.rounds, result)
    transfer = {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}
    llm = LLM(
        arguments.model,
        dtype=arguments.dtype,
        enable_prefix_caching=False,
        kv_transfer_config=transfer,
    )
    length = min(_PROMPT, model.max_model_len - 1)
    for _, label in rounds(arguments.rounds, [f"prompts of {length} to first token"]):
        prompt: TokensPrompt = {
            "prompt_token_ids": random.choices(range(model.get_vocab_size()), k=length)
        }
        for name in ("cold", OURS):
            start = time.perf_counter()
            llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
            result.add(label, "a minute", name, 60 / (time.perf_counter() - start))
    return result
