"""The 8-bit KV cache against the model's own type: tokens held, decoding, and perplexity."""

import argparse

from .offline import Offline
from .perplexity import perplexity_of, read_text
from .report import OURS, Result, rounds
from .workloads import WORKLOADS

_ROWS = "long8", "prefill"


def measure(arguments: argparse.Namespace) -> Result:
    text = read_text(arguments.text) if arguments.text else None
    works = {WORKLOADS[name].label: WORKLOADS[name] for name in _ROWS}
    engines, result = {}, Result()
    for name, dtype in ((OURS, "int8_per_token_head"), ("floats", "auto")):
        engine = engines[name] = Offline(arguments.model, arguments.dtype, kv_cache_dtype=dtype)
        usage = engine.utilities.get_memory_usage()
        tokens = usage["num_blocks"] * engine.llm.llm_engine.vllm_config.cache_config.block_size
        result.add("tokens held", "per MB", name, tokens / usage["kv_cache_bytes"] * 1e6)
        if text:
            result.add("perplexity", "", name, perplexity_of(engine.llm, text)[0])
    for number, label in rounds(arguments.rounds, works):
        engines[OURS].check(works[label])
        for name in reversed(engines) if number % 2 else engines:
            result.add(label, "tok/s", name, engines[name].rate(works[label]))
    return result
