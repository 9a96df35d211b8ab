"""Perplexity of quantized weights, scored as llama.cpp's llama-perplexity scores it."""

import argparse
import math
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from vllm import LLM, EngineArgs, SamplingParams, TokensPrompt

from hw_plugin import Refusal
from hw_plugin.formats import ONLINE

from .harness import OURS, Result
from .llama_cpp import LlamaCpp

_WINDOW = 512


def read_text(path: Path | None) -> str:
    if path is None:
        raise Refusal("This suite needs --text, a UTF-8 file.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refusal(f"--text: cannot read {path} as UTF-8: {error}") from None


def perplexity_of(llm: LLM, text: str) -> tuple[float, int]:
    """Returns the perplexity and the number of tokens read.

    Only each window's second half is scored, so that every token has context.
    """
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


def _score(model: str, method: str | None, dtype: Any, text: str) -> dict[str, Any]:
    llm = LLM(model, dtype=dtype, quantization=cast(Any, method), max_model_len=_WINDOW + 1)
    perplexity, tokens = perplexity_of(llm, text)
    engine: Any = llm.llm_engine.engine_core
    megabytes = engine.get_memory_usage()["weights_bytes"] / 1e6
    engine.shutdown()
    return {"perplexity": perplexity, "tokens": tokens, "weights, MB": megabytes}


def measure(arguments: argparse.Namespace) -> Result:
    """Measures perplexity against a GGUF file (on llama.cpp or us) or the unquantized model."""
    text, result, dtype = read_text(arguments.text), Result(), arguments.dtype
    peer = arguments.llama_cpp and LlamaCpp(arguments.llama_cpp, arguments.gguf, "llama-perplexity")
    methods: Iterable[str | None] = [arguments.quantization]
    base, baseline = "", None
    if peer:
        base, baseline = "llama.cpp", peer.perplexity(text, _WINDOW)
    is_stored = EngineArgs(arguments.model).create_model_config().quantization
    if not (is_stored or arguments.quantization):
        methods = ONLINE
    if not peer and (arguments.gguf or not is_stored):
        base = arguments.gguf.name if arguments.gguf else "unquantized"
        figures = _score(str(arguments.gguf or arguments.model), None, dtype, text)
        result.details[base], baseline = figures | {"rise, %": 0.0}, figures["perplexity"]
    for method in methods:
        label, figures = method or "as stored", _score(arguments.model, method, dtype, text)
        rise = baseline and 100 * (figures["perplexity"] / baseline - 1)
        result.details[label] = figures | {"rise, %": rise}
        result.add(label, "perplexity", OURS, figures["perplexity"])
        if baseline:
            result.add(label, "perplexity", base, baseline)
    return result
