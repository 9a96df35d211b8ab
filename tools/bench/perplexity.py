"""Perplexity under each of our quantizations, scored as llama.cpp's llama-perplexity scores it."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, cast

from vllm import LLM, SamplingParams

from hw_plugin import Refusal
from hw_plugin.quantization import ONLINE

from .report import OURS, Result

if TYPE_CHECKING:
    from vllm.inputs import TokensPrompt

_WINDOW = 512


def read_text(path: Path | None) -> str:
    if path is None:
        raise Refusal("This suite needs --text, a UTF-8 file.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refusal(f"--text: cannot read {path} as UTF-8: {error}") from None


def perplexity_of(llm: LLM, text: str) -> tuple[float, int]:
    """With the tokens read. Only each window's second half counts, so that all have context."""
    tokens = llm.get_tokenizer().encode(text)
    starts = range(0, len(tokens) - _WINDOW + 1, _WINDOW)
    if not starts:
        raise Refusal(f"--text has {len(tokens)} tokens, and needs at least {_WINDOW}.")
    prompts: list[TokensPrompt] = [
        {"prompt_token_ids": tokens[start : start + _WINDOW]} for start in starts
    ]
    outputs: list[Any] = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    scores = (
        output.prompt_logprobs[place][output.prompt_token_ids[place]].logprob
        for output in outputs
        for place in range(_WINDOW // 2 + 1, _WINDOW)
    )
    return math.exp(-fmean(scores)), len(starts) * _WINDOW


def measure(arguments: argparse.Namespace) -> Result:
    text, result, plain = read_text(arguments.text), Result(), 0.0
    for method in (None, *ONLINE):
        llm = LLM(
            arguments.model,
            dtype=arguments.dtype,
            quantization=cast(Any, method),
            max_model_len=_WINDOW + 1,
        )
        perplexity, tokens = perplexity_of(llm, text)
        engine: Any = llm.llm_engine.engine_core
        plain = plain or perplexity
        result.details[method or "unquantized"] = {
            "tokens": tokens,
            "rise, %": 100 * (perplexity / plain - 1),
            "weights, MB": engine.get_memory_usage()["weights_bytes"] / 1e6,
        }
        engine.shutdown()
        if method:
            result.add(method, "perplexity", OURS, perplexity)
            result.add(method, "perplexity", "unquantized", plain)
    return result
