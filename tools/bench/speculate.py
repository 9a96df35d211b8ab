"""Decoding with speculation against without, on real prompts, with the answers compared."""

import argparse
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from typing import Any

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from hw_plugin import Refusal

from . import llama_cpp
from .harness import OURS, Result, turns
from .prompts import PROMPTS
from .server import Server

_PLAIN, _PEER = "no speculation", "llama.cpp"
_TOKENS, _MANY = 96, 16
_ALL, _CROWD = "all prompts", f"{_MANY} requests"
_CONTEXT = 512
# llama.cpp's settings: the fastest on these prompts of those that docs/bench.md lists.
_PEER_NGRAM = "ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 7"
_PEER_DRAFT = "draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.5"


def _tokenize(llm: LLM, text: str) -> list[int]:
    tokenizer: Any = llm.get_tokenizer()
    chat = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(prompt, add_special_tokens=False)


def _decode(llm: LLM, prompts: Sequence[list[int]]) -> tuple[list[list[int]], int, float]:
    """Returns the greedy answers, and the tokens and seconds after all have a first token."""
    params = SamplingParams(max_tokens=_TOKENS, temperature=0, output_kind=RequestOutputKind.DELTA)
    engine: Any = llm.llm_engine
    answers: dict[str, list[int]] = {str(number): [] for number in range(len(prompts))}
    for name, tokens in zip(answers, prompts, strict=True):
        engine.add_request(name, {"prompt_token_ids": tokens}, params)
    marks = []
    while engine.has_unfinished_requests():
        for output in engine.step():
            answers[output.request_id] += output.outputs[0].token_ids
        if all(answers.values()):
            marks.append((sum(map(len, answers.values())), time.perf_counter()))
    return [*answers.values()], marks[-1][0] - marks[0][0], marks[-1][1] - marks[0][1]


def _engines(arguments: argparse.Namespace) -> dict[str, LLM]:
    methods: dict[str, Any] = {
        _PLAIN: None,
        "ngram": {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 1},
    }
    if arguments.draft:
        draft = {"model": arguments.draft, "quantization": "hw_int8", "num_speculative_tokens": 7}
        methods["draft"] = {"method": "draft_model"} | draft
    sizes: dict[str, Any] = {
        "max_model_len": _CONTEXT,
        "max_num_seqs": _MANY,
        "dtype": arguments.dtype,
        "quantization": arguments.quantization,
    }
    return {
        name: LLM(arguments.model, speculative_config=method, **sizes)
        for name, method in methods.items()
    }


def _peers(arguments: argparse.Namespace, stack: ExitStack) -> dict[str, Server]:
    """llama.cpp's servers, by the method that each one uses."""
    if not (arguments.llama_cpp or arguments.gguf or arguments.draft_gguf):
        return {}
    peer = llama_cpp.LlamaCpp(arguments.llama_cpp, arguments.gguf, "llama-server")
    methods = {_PLAIN: [], "ngram": ["--spec-type", *_PEER_NGRAM.split()]}
    if draft := arguments.draft_gguf:
        if not (arguments.draft and draft.is_file()):
            raise Refusal("--draft-gguf must be a file that holds the model given to --draft.")
        methods["draft"] = ["-md", str(draft), "--spec-type", *_PEER_DRAFT.split()]
    return {
        name: stack.enter_context(peer.serving("-c", str(_CONTEXT), *options))
        for name, options in methods.items()
    }


def _run(
    side: LLM | Server, batches: list[list[list[int]]], known: dict[str, list[list[int]]]
) -> tuple[int, float]:
    """Returns the batches' total tokens and seconds, and checks our answers against `known`."""
    timings = []
    for prompts in batches:
        if isinstance(side, Server):
            timings.append(llama_cpp.decode(side, prompts[0], _TOKENS))
            continue
        answers, tokens, seconds = _decode(side, prompts)
        if known.setdefault(str(prompts), answers) != answers:
            raise RuntimeError("Speculation changed an answer.")
        timings.append((tokens, seconds))
    return sum(tokens for tokens, _ in timings), sum(seconds for _, seconds in timings)


def measure(arguments: argparse.Namespace) -> Result:
    # By row, program and method, the tokens and the seconds of each round.
    runs: dict[tuple[str, str], list[tuple[int, float]]] = {}
    with ExitStack() as stack:
        peers, engines = _peers(arguments, stack), _engines(arguments)
        batches = {k: [[_tokenize(engines[_PLAIN], t)] for t in own] for k, own in PROMPTS.items()}
        every = [prompt for own in batches.values() for (prompt,) in own]
        batches[_CROWD] = [(every * _MANY)[:_MANY]]
        both = engines | {f"{_PEER}, {method}": server for method, server in peers.items()}
        rows = {label: engines if label == _CROWD else both for label in batches}
        known: dict[str, list[list[int]]] = {}
        for label, name, side in turns(arguments.rounds, rows):
            runs.setdefault((label, name), []).append(_run(side, batches[label], known))
    for name in both:
        by_round = zip(*(runs[kind, name] for kind in PROMPTS), strict=True)
        runs[_ALL, name] = [(sum(n for n, _ in all), sum(s for _, s in all)) for all in by_round]
    result = Result()
    for method, label in product([*engines][1:], (*PROMPTS, _ALL, _CROWD)):
        names = {
            OURS: method,
            _PLAIN: _PLAIN,
            _PEER: f"{_PEER}, {_PLAIN}",
            f"{_PEER} speculating": f"{_PEER}, {method}",
        }
        for series, name in names.items():
            for tokens, seconds in runs.get((label, name), ()):
                result.add(f"{method}, {label}", "tok/s", series, tokens / seconds)
    return result
