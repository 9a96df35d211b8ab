"""The prompt cache: a first token after a restart, and what saving costs."""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig

from hw_plugin import Refusal
from hw_plugin.config import settings
from hw_plugin.native.machine import seconds

from . import timing
from .harness import OURS, Result, turns
from .offline import measured
from .workloads import Rates, Workload

_DEPTH, _ANSWER = 8000, 128


@contextmanager
def _engine(arguments: argparse.Namespace, folder: Path | None) -> Iterator[LLM]:
    options: dict[str, Any] = {"dtype": arguments.dtype, "quantization": arguments.quantization}
    if folder:
        options["kv_transfer_config"] = KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"spec_name": "FSOffloadingSpec", "root_dir": str(folder)},
        )
    llm = LLM(arguments.model, disable_log_stats=False, **options)
    try:
        timing.rates(llm, 1, 16, 4, False)
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def _cold_files(folder: Path) -> list[Path]:
    files = [*folder.glob("*/*.kv")]
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return files


def _read_seconds(folder: Path, threads: int) -> float:
    def read(path: Path) -> None:
        buffer = bytearray(1 << 20)
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    files = _cold_files(folder)
    with ThreadPoolExecutor(threads) as pool:
        return seconds(lambda: [*pool.map(read, files)])


def _restore(llm: LLM, folder: Path, prompt: list[int]) -> tuple[float, float]:
    """Returns the seconds to the first token, and the bytes a second of loading the KV."""
    _cold_files(folder)
    start = time.perf_counter()
    (output,) = llm.generate(
        {"prompt_token_ids": prompt}, SamplingParams(max_tokens=1), use_tqdm=False
    )
    first_token = time.perf_counter() - start
    if not output.num_cached_tokens:
        raise Refusal("The prompt was not restored. The log above says why.")
    counts = {each.name: each.value for metric in REGISTRY.collect() for each in metric.samples}
    size, loading = (counts[f"vllm:kv_offload_load_{name}_total"] for name in ("bytes", "time"))
    return first_token, size / loading


def _round(arguments: argparse.Namespace, depth: int, folder: Path | None, result: Result) -> Rates:
    with _engine(arguments, folder) as llm:
        if depth + _ANSWER >= llm.model_config.max_model_len:
            raise Refusal(
                f"The model takes {llm.model_config.max_model_len} tokens. Lower --depth."
            )
        random.seed(depth)
        rates = measured(
            timing.rates(llm, 1, depth, _ANSWER, False), Workload("prompt_cache", 1, depth, 0)
        )
        random.seed(depth)  # So that this is the same prompt.
        prompt = random.choices(range(llm.model_config.get_vocab_size()), k=depth)
    if folder:
        with _engine(arguments, folder) as llm:
            first_token, loading = _restore(llm, folder, prompt)
        size = sum(file.stat().st_size for file in folder.glob("*/*.kv"))
        reading = min(_read_seconds(folder, threads) for threads in (1, 8))
        result.add(f"first token of {depth:,}, after a restart", "tok/s", OURS, depth / first_token)
        result.add(f"restoring {depth:,}", "MB/s", OURS, loading / 1e6)
        result.add(f"restoring {depth:,}", "MB/s", "reading", size / reading / 1e6)
    else:
        result.add(f"first token of {depth:,}, after a restart", "tok/s", "off", rates.prefill)
    return rates


def measure(arguments: argparse.Namespace) -> Result:
    if settings.prompt_cache():
        raise Refusal("This suite makes a cache of its own. Unset HW_PLUGIN_PROMPT_CACHE.")
    depths = {f"{depth:,}": {OURS: depth, "off": depth} for depth in arguments.depth or [_DEPTH]}
    result = Result(
        notes=["The page cache is cold. Restoring leaves out the step that follows it."]
    )
    for label, name, depth in turns(arguments.rounds, depths):
        with tempfile.TemporaryDirectory(dir=arguments.out.parent) as folder:
            rates = _round(arguments, depth, Path(folder) if name == OURS else None, result)
        result.add(f"prefill of {label}, while saving", "tok/s", name, rates.prefill)
        result.add(f"decode at {label}, while saving", "tok/s", name, rates.decode)
    return result
