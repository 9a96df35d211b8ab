"""What an engine costs besides its speed: time to start, and memory at first and after use."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from huggingface_hub import try_to_load_from_cache
from vllm import LLM, SamplingParams

from hw_plugin.quantization import GGUF
from hw_plugin.quantization.gguf.container import File

from .report import OURS, Result, rounds

if TYPE_CHECKING:
    from vllm.inputs import TokensPrompt

_MB = 1e6
_KV_BYTES = 2 << 30
_REQUESTS, _WARM_UP_REQUESTS = 2000, 400

Options = dict[str, Any]


def _start_seconds(options: Options, eager: bool) -> float:
    start = time.perf_counter()
    llm = LLM(**options, enforce_eager=eager)
    seconds = time.perf_counter() - start
    llm.llm_engine.engine_core.shutdown()
    return seconds


def _resident() -> float:
    return psutil.Process().memory_info().rss / _MB


def _in_process(options: Options) -> LLM:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return LLM(**options, kv_cache_memory_bytes=_KV_BYTES, max_model_len=512)


def _loaded_megabytes(options: Options) -> float:
    """Everything that LLM(...) adds but the KV cache, the modules that it imports included."""
    before = _resident()
    llm = _in_process(options)
    llm.generate("Hello", SamplingParams(max_tokens=4), use_tqdm=False)
    return _resident() - before - _KV_BYTES / _MB


def _loading_peak(options: Options) -> float:
    """The most that loading adds, without the checkpoint's mapped pages, which Linux can drop."""
    process, loaded = psutil.Process(), threading.Event()

    def private() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    def watch() -> int:
        peak = 0
        while not loaded.wait(0.01):
            peak = max(peak, private())
        return peak

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with ThreadPoolExecutor(1) as pool:
        before, peak = private(), pool.submit(watch)
        try:
            LLM(
                **options,
                max_model_len=16,
                num_gpu_blocks_override=4,
                kv_cache_memory_bytes=_KV_BYTES,
            )
        finally:
            loaded.set()
    return (peak.result() - before) / _MB


def _megabytes_in_use(options: Options) -> tuple[float, float]:
    """Once warm, and after many more requests of mixed lengths and options."""
    llm, rng = _in_process(options), random.Random(0)
    draws: list[dict[str, Any]] = [
        {"temperature": 0},
        {"top_p": 0.9, "seed": 1},
        {"top_k": 20, "logprobs": 2},
        {"repetition_penalty": 1.2, "min_p": 0.05},
    ]

    def serve(count: int) -> float:
        while count:
            batch = min(count, rng.randint(1, 48))
            prompts: list[TokensPrompt] = [
                {"prompt_token_ids": rng.choices(range(100), k=rng.randint(1, 40))}
                for _ in range(batch)
            ]
            params = [
                SamplingParams(max_tokens=rng.randint(1, 12), **rng.choice(draws)) for _ in prompts
            ]
            llm.generate(prompts, params, use_tqdm=False)
            count -= batch
        return _resident()

    return serve(_WARM_UP_REQUESTS), serve(_REQUESTS)


def _checkpoint_megabytes(model: str) -> float:
    folder = Path(model)
    if not folder.is_dir():
        folder = Path(str(try_to_load_from_cache(model, "config.json"))).parent
    scheme = json.loads((folder / "config.json").read_bytes()).get("quantization_config") or {}
    if scheme.get("quant_method") == GGUF:
        files = (File(Path(path)) for path in (scheme["file"], scheme["mmproj"]) if path)
        return sum(tensor.n_bytes for file in files for tensor in file.tensors.values()) / _MB
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) / _MB


def _fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(arguments: argparse.Namespace) -> Result:
    model = {name: getattr(arguments, name) for name in ("model", "dtype", "quantization")}
    result = Result()
    _fresh(_start_seconds, model, True)  # Downloads the weights, and fills vLLM's caches.
    checkpoint = _checkpoint_megabytes(arguments.model)
    for _, label in rounds(arguments.rounds, ("start-up", "memory, loaded", "peak in loading")):
        if label == "start-up":
            result.add(label, "s", OURS, _fresh(_start_seconds, model, False))
            result.add(label, "s", "eager", _fresh(_start_seconds, model, True))
        else:
            probe = _loaded_megabytes if label == "memory, loaded" else _loading_peak
            result.add(label, "MB", OURS, _fresh(probe, model))
            if checkpoint:
                result.add(label, "MB", "checkpoint", checkpoint)
    if not arguments.skip_soak:
        for _, label in rounds(1, [f"after {_REQUESTS:,} requests"]):
            before, after = _fresh(_megabytes_in_use, model)
            result.add(label, "MB", OURS, after)
            result.add(label, "MB", "before", before)
    return result
