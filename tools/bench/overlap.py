"""How much of the wait for all-reduces two-batch overlap hides, and what it costs on one host.

Overlap goes on and off inside one engine, through its thresholds.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from hw_plugin.config.default_dtype import dtype_of

from .hosts import Node, two_hosts
from .offline import Offline
from .report import OURS, Result, rounds
from .server import launch
from .workloads import Workload

_PREFILL = Workload("prefill of 2 x 256", 2, 256, 0)
_DECODE = Workload("decode, 32 requests", 32, 4, 8)
# The share of a step that the link is slowed to take.
_WAIT = 0.4
_OPTIONS = {"tensor_parallel_size": 2, "enable_dbo": True, "max_model_len": 1024}


@contextmanager
def _engine(model: str, dtype: str, **options: Any) -> Iterator[Offline]:
    ours = Offline(model, dtype, **_OPTIONS, **options)
    try:
        yield ours
    finally:
        ours.llm.llm_engine.engine_core.shutdown()


def _rate(ours: Offline, work: Workload, overlap: bool) -> float:
    def switch(worker: Any) -> None:
        config, least = worker.model_runner.parallel_config, 2 if overlap else 1 << 30
        config.dbo_prefill_token_threshold = config.dbo_decode_token_threshold = least

    ours.llm.collective_rpc(switch)
    return ours.rate(work)


def _step_seconds(
    ours: Offline, nodes: tuple[Node, ...], link: float | None, overlap: bool
) -> float:
    for node in nodes:
        node.limit(link)
    # Both prompts then go in one step.
    ours.utilities.init_metric(True, _PREFILL.requests)
    return _PREFILL.requests * _PREFILL.prompt / _rate(ours, _PREFILL, overlap)


def _across_hosts(model: str, arguments: argparse.Namespace, result: Result) -> None:
    home, environment = os.sched_getaffinity(0), dict(os.environ)
    with two_hosts() as nodes:
        head, other = nodes
        flags = f"--headless --nnodes 2 --node-rank 1 --master-addr {head.address} --enable-dbo"
        flags += f" -tp 2 --max-model-len 1024 --dtype {arguments.dtype}"
        flags += " --max-num-batched-tokens 2048 --max-num-seqs 64 --no-enable-prefix-caching"
        sizes = {"max_num_batched_tokens": 2048, "max_num_seqs": 64}
        with launch(model, *flags.split(), env=other.env, prefix=other.prefix), head.entered():
            os.environ.update(head.env)
            os.sched_setaffinity(0, head.cpus)
            with _engine(
                model, arguments.dtype, nnodes=2, master_addr=head.address, **sizes
            ) as ours:
                config = ours.llm.model_config
                reduced = (2 * config.get_total_num_hidden_layers() + 1) * config.get_hidden_size()
                bits = 8 * _PREFILL.requests * _PREFILL.prompt * reduced * dtype_of(config).itemsize
                for _, label in rounds(arguments.rounds, ["prefill step, slow link"]):
                    fast = _step_seconds(ours, nodes, None, False)
                    link = bits / (fast * _WAIT / (1 - _WAIT))
                    whole, split = (_step_seconds(ours, nodes, link, on) for on in (False, True))
                    for name, seconds in (
                        (OURS, split),
                        ("whole", whole),
                        ("whole, fast link", fast),
                    ):
                        result.add(label, "s", name, seconds)
                    result.add("share of a whole step spent waiting", "", OURS, 1 - fast / whole)
                    result.add(
                        "share of that wait hidden", "", OURS, (whole - split) / (whole - fast)
                    )
                    result.add("the link", "Mbit/s", OURS, link / 1e6)
    os.sched_setaffinity(0, home)
    os.environ.clear()
    os.environ.update(environment)


def measure(arguments: argparse.Namespace) -> Result:
    model, result = arguments.model, Result()
    if not Path(model).is_dir():
        model = snapshot_download(
            model, allow_patterns=["*.json", "*.txt", "model*.safetensors"], ignore_patterns="*/*"
        )
    os.environ.update(VLLM_ALLOW_INSECURE_SERIALIZATION="1", VLLM_CPU_KVCACHE_SPACE="1")
    _across_hosts(model, arguments, result)
    works = {f"{work.label}, one host": work for work in (_PREFILL, _DECODE)}
    with _engine(model, arguments.dtype) as ours:
        for number, label in rounds(arguments.rounds, works):
            ours.utilities.init_metric(True, works[label].requests)
            for overlap in (number % 2 == 0, number % 2 == 1):
                result.add(
                    label, "tok/s", OURS if overlap else "whole", _rate(ours, works[label], overlap)
                )
    return result
