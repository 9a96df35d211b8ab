"""Decoding with speculation against without, on real prompts, with the answers compared."""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import product
from typing import Any

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from hw_plugin import Refusal

from . import llama_cpp
from .prompts import PROMPTS
from .report import OURS, Result, rounds
from .server import Server

_PLAIN, _PEER = "no speculation", "llama.cpp"
_TOKENS, _MANY = 96, 16
_ALL, _CROWD = "all prompts", f"{_MANY} requests"
_CONTEXT = 512
# llama.cpp's settings: the fastest on these prompts of those that docs/performance.md lists.
_PEER_NGRAM = "ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 7"
_PEER_DRAFT = "draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.5"


def _tokenize(llm: LLM, text: str) -> list[int]:
    tokenizer: Any = llm.get_tokenizer()
    chat = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(prompt, add_special_tokens=False)


def _decode(llm: LLM, prompts: Sequence[list[int]]) -> tuple[list[list[int]], int, float]:
    """The greedy answers, and the tokens and seconds from when all have their first token."""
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


def _turn(
    engines: dict[str, LLM], peers: dict[str, Server], texts: list[str], backwards: bool
) -> Iterator[tuple[tuple[str, str], tuple[int, float]]]:
    """Each program and method, with its tokens and seconds for one batch."""
    prompts, answers = [_tokenize(engines[_PLAIN], text) for text in texts], []
    sides = [(OURS, method) for method in engines]
    sides += [(_PEER, method) for method in peers if len(prompts) == 1]
    for program, method in reversed(sides) if backwards else sides:
        if program == OURS:
            answer, tokens, seconds = _decode(engines[method], prompts)
            answers.append(answer)
        else:
            tokens, seconds = llama_cpp.decode(peers[method], prompts[0], _TOKENS)
        yield (program, method), (tokens, seconds)
    if any(answer != answers[0] for answer in answers):
        raise RuntimeError(f"Speculation changed the answer to {texts[0]!r}.")


def measure(arguments: argparse.Namespace) -> Result:
    texts = [text for kind in PROMPTS.values() for text in kind]
    batches = {kind: [[text] for text in own] for kind, own in PROMPTS.items()}
    batches[_CROWD] = [(texts * _MANY)[:_MANY]]
    # By round, row, and program and method, the tokens and the seconds of each batch.
    runs: dict[tuple[int, str, tuple[str, str]], list[tuple[int, float]]] = {}
    with ExitStack() as stack:
        peers, engines = _peers(arguments, stack), _engines(arguments)
        for number, label in rounds(arguments.rounds, batches):
            for turn, batch in enumerate(batches[label], number):
                for side, timing in _turn(engines, peers, batch, backwards=turn % 2 == 1):
                    for row in (label,) if label == _CROWD else (label, _ALL):
                        runs.setdefault((number, row, side), []).append(timing)
    result = Result()
    for method in [*engines][1:]:
        sides = {
            OURS: (OURS, method),
            _PLAIN: (OURS, _PLAIN),
            _PEER: (_PEER, _PLAIN),
            f"{_PEER} speculating": (_PEER, method),
        }
        for label, number, series in product(
            (*PROMPTS, _ALL, _CROWD), range(arguments.rounds), sides
        ):
            if timings := runs.get((number, label, sides[series])):
                counts, times = zip(*timings, strict=True)
                result.add(f"{method}, {label}", "tok/s", series, sum(counts) / sum(times))
    return result
