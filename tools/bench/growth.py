"""The cache that one request holds as it grows, against the KV of the attention layers alone."""

import argparse
from typing import Any

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from .report import OURS, Result

LENGTHS = 2_000, 20_000
_ROOM = 256  # For the tokens that are decoded while the engine is asked.
# A hybrid holds the state of its prompt's previous chunk for a step or two after the prefill.
_SETTLED = 8


def _held_bytes(llm: LLM, length: int) -> float:
    """While the request decodes. The engine's utilities count the blocks that are not free."""
    engine: Any = llm.llm_engine
    params = SamplingParams(max_tokens=_ROOM, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    tokens = [(length + n) % llm.model_config.get_vocab_size() for n in range(length)]
    engine.add_request("growing", {"prompt_token_ids": tokens}, params)
    decoded = 0
    while decoded < _SETTLED:
        decoded += sum(len(output.outputs[0].token_ids) for output in engine.step())
    usage = engine.engine_core.get_memory_usage()
    engine.abort_request(["growing"])
    used = usage["num_blocks"] - 1 - usage["free_blocks"]  # vLLM keeps one block back.
    return used * usage["kv_cache_bytes"] / usage["num_blocks"]


def measure(arguments: argparse.Namespace) -> Result:
    llm = LLM(arguments.model, dtype=arguments.dtype, max_model_len=LENGTHS[-1] + _ROOM)
    utilities: Any = llm.llm_engine.engine_core
    held = [_held_bytes(llm, length) / 1e6 for length in LENGTHS]
    # A decode step reads the weights, the states and all of the KV, and only the KV grows.
    read = [utilities.get_hfu_info(1, length, 2)["decode"]["bytes"] / 1e6 for length in LENGTHS]
    result = Result()
    for length, size in zip(LENGTHS, held, strict=True):
        result.add(f"held at {length:,} tokens", "MB", OURS, size)
    result.add("growth", "MB", OURS, held[1] - held[0])
    if read[1] > read[0]:
        result.add("growth", "MB", "attention's KV", read[1] - read[0])
    return result
