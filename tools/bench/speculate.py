"""Decoding with speculation against without, on real prompts, with the answers compared."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from .prompts import PROMPTS
from .report import OURS, Result, rounds

_PLAIN = "no speculation"
_TOKENS, _MANY = 96, 16
_ALL, _CROWD = "all prompts", f"{_MANY} requests"


def _decode(llm: LLM, texts: Sequence[str]) -> tuple[list[list[int]], int, float]:
    """The greedy answers, and the tokens and seconds from when all have their first token."""
    params = SamplingParams(max_tokens=_TOKENS, temperature=0, output_kind=RequestOutputKind.DELTA)
    engine: Any = llm.llm_engine
    tokenizer: Any = llm.get_tokenizer()
    answers: dict[str, list[int]] = {str(number): [] for number in range(len(texts))}
    for name, text in zip(answers, texts, strict=True):
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer.encode(prompt, add_special_tokens=False)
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
    sizes: dict[str, Any] = {"max_model_len": 512, "max_num_seqs": _MANY, "dtype": arguments.dtype}
    return {
        name: LLM(arguments.model, speculative_config=method, **sizes)
        for name, method in methods.items()
    }


def measure(arguments: argparse.Namespace) -> Result:
    engines, result = _engines(arguments), Result()
    texts = [text for kind in PROMPTS.values() for text in kind]
    batches = {kind: [[text] for text in own] for kind, own in PROMPTS.items()}
    batches[_CROWD] = [(texts * _MANY)[:_MANY]]
    # For each round, label and engine, the tokens and the seconds of each batch.
    runs: dict[tuple[int, str], dict[str, list[tuple[int, float]]]] = {}
    for number, label in rounds(arguments.rounds, batches):
        for turn, batch in enumerate(batches[label], number):
            answers = []
            for name in reversed(engines) if turn % 2 else engines:
                answer, tokens, seconds = _decode(engines[name], batch)
                answers.append(answer)
                for row in (label,) if label == _CROWD else (label, _ALL):
                    runs.setdefault((number, row), {}).setdefault(name, []).append(
                        (tokens, seconds)
                    )
            if any(answer != answers[0] for answer in answers):
                raise RuntimeError(f"Speculation changed an answer in '{label}'.")
    for method in [*engines][1:]:
        for number in range(arguments.rounds):
            for label in (*PROMPTS, _ALL, _CROWD):
                for series, name in ((OURS, method), (_PLAIN, _PLAIN)):
                    counts, times = zip(*runs[number, label][name], strict=True)
                    result.add(f"{method}, {label}", "tok/s", series, sum(counts) / sum(times))
    return result
