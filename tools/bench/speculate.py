"""Whole answers to real requests, under default settings and with no speculation.

An engine drafts from its earlier answers, so no request is timed twice: each round has its own.
"""

import argparse
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from hw_plugin import Refusal

from . import llama_cpp
from .harness import OURS, Result, turns
from .prompts import TIMED, TUNING
from .server import Server

_PLAIN, _DRAFT = "no speculation", "--draft"
_TOKENS, _MANY = 128, 16
_ALL, _CROWD, _SAMPLED = "all kinds", f"{_MANY} requests", ", sampled"
_CONTEXT = 768
# Each peer's flag, its usual options, and its settings for n-grams and for a draft model. They are
# the fastest of those that docs/bench.md lists.
_PEERS = {
    "llama.cpp": (
        "--llama-cpp",
        [],
        "ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 7",
        "draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.5",
    ),
    "ik_llama.cpp": (
        "--ik-llama-cpp",
        ["-rtr"],
        "ngram-simple:n_max=3,ngram_size_n=2,ngram_size_m=3",
        "draft:n_max=7,p_min=0.5",
    ),
}


class _Job(NamedTuple):
    prompts: list[list[int]]
    sampling: dict[str, Any]
    salt: str  # Jobs with different salts learn nothing from each other.


def _tokenize(llm: LLM, kind: str, text: str) -> list[int]:
    tokenizer: Any = llm.get_tokenizer()
    options = {"add_generation_prompt": True, "enable_thinking": kind == "reasoning"}
    chat = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, **options)
    return tokenizer.encode(prompt, add_special_tokens=False)


def _decode(llm: LLM, job: _Job) -> tuple[list[list[int]], int, float]:
    """Returns the answers, and the tokens and seconds of decoding.

    One request is timed from its first token. Several would start at times that depend on their
    drafts, so they are timed whole, with their prompts in the prefix cache.
    """
    params = SamplingParams(max_tokens=_TOKENS, output_kind=RequestOutputKind.DELTA, **job.sampling)
    engine: Any = llm.llm_engine
    prompts: Any = [{"prompt_token_ids": own, "cache_salt": job.salt} for own in job.prompts]
    answers: dict[str, list[int]] = {str(number): [] for number in range(len(prompts))}
    marks = []
    if len(prompts) > 1:
        llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
        marks.append((0, time.perf_counter()))
    for name, prompt in zip(answers, prompts, strict=True):
        engine.add_request(name, prompt, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            answers[output.request_id] += output.outputs[0].token_ids
        if count := sum(map(len, answers.values())):
            marks.append((count, time.perf_counter()))
    return [*answers.values()], marks[-1][0] - marks[0][0], marks[-1][1] - marks[0][1]


def _engines(arguments: argparse.Namespace) -> dict[str, LLM]:
    methods: dict[str, Any] = {OURS: None, _PLAIN: None}
    if arguments.draft:
        draft = {"model": arguments.draft, "quantization": "hw_int8", "num_speculative_tokens": 7}
        methods[_DRAFT] = {"method": "draft_model"} | draft
    sizes: dict[str, Any] = {
        "max_model_len": _CONTEXT,
        "max_num_seqs": _MANY,
        "dtype": arguments.dtype,
        "quantization": arguments.quantization,
    }
    engines = {}
    for name, method in methods.items():
        os.environ["HW_PLUGIN_SPECULATION"] = "on" if name == OURS else "off"
        engines[name] = LLM(arguments.model, speculative_config=method, **sizes)
    while any(engines[OURS].collective_rpc("call_hook", args=("is_copying",))):
        time.sleep(1)
    return engines


def _peers(arguments: argparse.Namespace, stack: ExitStack) -> dict[str, Server]:
    """Returns the peers' servers, one for each of their methods."""
    if (draft := arguments.draft_gguf) and not draft.is_file():
        raise Refusal(f"--draft-gguf: there is no file {draft}.")
    binaries = {"llama.cpp": arguments.llama_cpp, "ik_llama.cpp": arguments.ik_llama_cpp}
    asked = [name for name, binary in binaries.items() if binary]
    servers = {}
    for name in asked or ["llama.cpp"] * bool(arguments.gguf or draft):
        flag, always, ngrams, by_draft = _PEERS[name]
        peer = llama_cpp.LlamaCpp(binaries[name], arguments.gguf, "llama-server", flag)
        methods = {name: [], f"{name}, n-grams": ["--spec-type", *ngrams.split()]}
        if draft:
            methods[f"{name}, draft"] = ["-md", str(draft), "--spec-type", *by_draft.split()]
        for label, options in methods.items():
            serving = peer.serving("-c", str(_CONTEXT), *always, *options)
            servers[label] = stack.enter_context(serving)
    return servers


def _jobs(llm: LLM, rounds: int) -> dict[str, list[_Job]]:
    """Returns each row's job for each round."""
    default = llm.get_default_sampling_params()
    sampled = {name: getattr(default, name) for name in ("temperature", "top_p", "top_k", "min_p")}
    prompts = {kind: [_tokenize(llm, kind, text) for text in own] for kind, own in TIMED.items()}
    jobs = {
        kind + suffix: [_Job([prompt], sampling, f"one{suffix}") for prompt in own[:rounds]]
        for suffix, sampling in (("", {"temperature": 0}), (_SAMPLED, sampled | {"seed": 0}))
        for kind, own in prompts.items()
    }
    crowd = [prompt for own in prompts.values() for prompt in own]
    crowd += [_tokenize(llm, "chat", text) for text in TUNING["chat"]]
    jobs[_CROWD] = [_Job(crowd[:_MANY], {"temperature": 0}, f"many {n}") for n in range(rounds)]
    return jobs


def _run(side: LLM | Server, job: _Job, known: dict[str, object]) -> tuple[int, float]:
    """Returns the job's tokens and seconds, and checks our answers against `known`."""
    if isinstance(side, Server):
        return llama_cpp.decode(side, job.prompts[0], _TOKENS, job.sampling)
    answers, tokens, seconds = _decode(side, job)
    if known.setdefault(str(job), answers) != answers:
        raise RuntimeError("Speculation changed an answer.")
    return tokens, seconds


def _total(timings: Sequence[tuple[int, float]]) -> tuple[int, float]:
    return sum(tokens for tokens, _ in timings), sum(seconds for _, seconds in timings)


def measure(arguments: argparse.Namespace) -> Result:
    rounds = min(arguments.rounds, *map(len, TIMED.values()))
    # By row and side, the tokens and the seconds of each round.
    runs: dict[tuple[str, str], list[tuple[int, float]]] = {}
    with ExitStack() as stack:
        peers, engines = _peers(arguments, stack), _engines(arguments)
        jobs, both = _jobs(engines[OURS], rounds), engines | peers
        rows = {label: engines if label == _CROWD else both for label in jobs}
        known: dict[str, object] = {}
        for label, name, side in turns(rounds, rows):
            own = runs.setdefault((label, name), [])
            own.append(_run(side, jobs[label][len(own)], known))
    for name in both:
        for suffix in ("", _SAMPLED):
            by_round = zip(*(runs[kind + suffix, name] for kind in TIMED), strict=True)
            runs[_ALL + suffix, name] = [*map(_total, by_round)]
    result = Result(peers=[*peers])
    for (label, name), timings in runs.items():
        for tokens, seconds in timings:
            result.add(label, "tok/s", name, tokens / seconds)
    return result
