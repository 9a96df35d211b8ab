"""Embedding or reranking, beside ONNX Runtime and OpenVINO at their best, and through a server."""

import argparse
import asyncio
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import aiohttp
import torch
from torch import Tensor
from vllm import LLM

from hw_plugin import Refusal
from hw_plugin.native.machine import seconds

from .harness import OURS, Result, turns
from .llama_cpp import LlamaCpp
from .server import serving

_TEXTS, _SHORTEST, _LONGEST = 1024, 4, 250
_QUERIES, _QUERY_WORDS = 300, 10
_BATCHES = 1, 2, 4, 8, 16, 32
_CLIENTS = 32
_BULK, _SINGLE = "texts of mixed lengths", f"one {_QUERY_WORDS}-word text at a time"
_SERVED, _SERVED_ALONE = f"served to {_CLIENTS} clients", "short texts served to one client"
_LLAMA_CPP = "llama-server"

Run = Callable[[Sequence[str]], object]


class _Workload:
    """Random texts, with lengths spread evenly on a log scale from a query's to a passage's."""

    def __init__(self, llm: LLM) -> None:
        rng, vocabulary = random.Random(0), llm.get_tokenizer().get_vocab()
        words = sorted(word for word in vocabulary if word.isascii() and word.isalpha())
        is_reranker = "embed" not in llm.supported_tasks
        if is_reranker and "classify" not in llm.supported_tasks:
            raise Refusal("This model neither embeds nor scores a text. Choose one that does.")
        room = llm.model_config.max_model_len - 6 - is_reranker * _QUERY_WORDS
        longest = min(_LONGEST, room)
        lengths = (_SHORTEST * (longest / _SHORTEST) ** rng.random() for _ in range(_TEXTS))
        self.texts = [" ".join(rng.choices(words, k=round(length))) for length in lengths]
        ordered = sorted(self.texts, key=len)
        # For choosing the peers' settings. Like the whole when sorted, these need little padding.
        self.sample = ordered[224:288] + ordered[736:800]
        # A base-sized model takes eight times as long over a text as a small one.
        share = 1 if llm.model_config.get_hidden_size() <= 512 else 4
        self.texts, self.sample = self.texts[::share], self.sample[::share]
        self.short = [
            " ".join(rng.choices(words, k=_QUERY_WORDS)) for _ in range(_QUERIES // share)
        ]
        # What a reranker scores every text against.
        self.query = self.short[0] if is_reranker else None


def _ours(llm: LLM, query: str | None, texts: Sequence[str]) -> list[list[float]]:
    if query:
        return [[item.outputs.score] for item in llm.score(query, [*texts], use_tqdm=False)]
    return [item.outputs.embedding for item in llm.embed(texts, use_tqdm=False)]  # type: ignore[union-attr]


def _rate(run: Run, texts: Sequence[str]) -> float:
    time.sleep(0.5)  # Each runtime's threads spin for a while after its last call.
    return len(texts) / seconds(run, texts)


def _one_at_a_time(run: Run, texts: Sequence[str]) -> None:
    for text in texts:
        run([text])


def _error(found: Tensor, expected: Tensor) -> dict[str, float | None]:
    if expected.shape[1] == 1:
        return {"worst difference, thousandths": float((found - expected).abs().max()) * 1000}
    least = float(torch.cosine_similarity(found, expected).min())
    return {"1 - least cosine, millionths": (1 - least) * 1e6}


def _best_peers(
    arguments: argparse.Namespace, llm: LLM, work: _Workload, result: Result
) -> dict[str, dict[str, Run]]:
    """Returns each runtime's fastest file and batch size by row, and records all accuracies."""
    from .onnx_peers import Peers

    pooler = llm.model_config.pooler_config
    pooling = None if work.query or not pooler else pooler.seq_pooling_type
    if pooling == "LAST":
        raise Refusal("This suite's peers pool by the mean or the first token. Choose an encoder.")
    trials: dict[str, list[tuple[float, str, Run]]] = {_BULK: [], _SINGLE: []}
    sample = work.sample
    with tempfile.TemporaryDirectory() as folder:
        peers = Peers(arguments.model, pooling, Path(folder))
        expected = peers.run(peers.reference(), 4, work.query, sample)
        errors = {OURS: _error(torch.tensor(_ours(llm, work.query, sample)), expected)}
        for name, kind, network in peers.networks(bool(arguments.quantization), arguments.onnx):
            runs = [partial(peers.run, network, batch, work.query) for batch in _BATCHES]
            errors[f"{name}, {kind}"] = _error(runs[0](sample), expected)
            trials[_BULK] += [(_rate(run, sample), name, run) for run in runs]
            single = partial(_one_at_a_time, runs[0])
            trials[_SINGLE].append((_rate(single, work.short), name, single))
    result.details |= errors
    return {
        label: {name: run for _, name, run in sorted(tried, key=lambda trial: trial[0])}
        for label, tried in trials.items()
    }


async def _post_all(url: str, query: str | None, texts: Sequence[str], clients: int) -> None:
    async def client(session: aiohttp.ClientSession, waiting: Iterator[str]) -> None:
        for text in waiting:
            # base64 is what OpenAI's own client asks for.
            route, body = (
                ("/rerank", {"query": query, "documents": [text]})
                if query
                else ("/v1/embeddings", {"input": text, "encoding_format": "base64"})
            )
            async with session.post(url + route, json=body) as reply:
                await reply.read()

    waiting = iter(texts)
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(client(session, waiting) for _ in range(clients)))


def _served(url: str, query: str | None, clients: int, texts: Sequence[str]) -> None:
    asyncio.run(_post_all(url, query, texts, clients))


def _best_llama_server(peer: LlamaCpp, work: _Workload, servers: ExitStack) -> dict[str, Run]:
    """Starts llama-server for each served row, with its fastest slot count and attention."""
    found = {}
    for label, clients, texts in (_SERVED_ALONE, 1, work.short), (_SERVED, _CLIENTS, work.sample):
        trials = []
        for slots, flash in itertools.product({1, min(4, clients), clients}, ("on", "off")):
            sizes = "-c", str(512 * slots), "-b", "2048", "-ub", "512", "--cache-ram", "0"
            options = "--rerank" if work.query else "--embeddings", "-fa", flash, *sizes
            with peer.serving(*options, slots=slots) as server:
                run = partial(_served, server.url, work.query, clients)
                run(work.short[:20])
                trials.append((_rate(run, texts), slots, options))
        _, slots, options = max(trials)
        server = servers.enter_context(peer.serving(*options, slots=slots))
        found[label] = partial(_served, server.url, work.query, clients)
    return found  # type: ignore[return-value]


def measure(arguments: argparse.Namespace) -> Result:
    if missing := [name for name in ("onnx", "onnxruntime", "openvino") if not find_spec(name)]:
        raise Refusal(f"This suite needs {missing[0]}. Install the package's `bench` extra.")
    if arguments.onnx and not arguments.onnx.is_file():
        raise Refusal(f"--onnx names {arguments.onnx}, which is not a file.")
    model, dtype, quantization = arguments.model, arguments.dtype, arguments.quantization
    peer = arguments.llama_cpp and LlamaCpp(arguments.llama_cpp, arguments.gguf, _LLAMA_CPP)
    llm = LLM(
        model, runner="pooling", dtype=dtype, quantization=quantization, enable_prefix_caching=False
    )
    work, result = _Workload(llm), Result()
    runs, ours = _best_peers(arguments, llm, work, result), partial(_ours, llm, work.query)
    runs[_BULK] = {OURS: ours, **runs[_BULK]}
    runs[_SINGLE] = {OURS: partial(_one_at_a_time, ours), **runs[_SINGLE]}
    options = ["--runner", "pooling", "--no-enable-prefix-caching"]
    with serving(arguments, *options) as server, ExitStack() as servers:
        runs[_SERVED_ALONE] = {OURS: partial(_served, server.url, work.query, 1)}
        runs[_SERVED] = {OURS: partial(_served, server.url, work.query, _CLIENTS)}
        runs[_SERVED][OURS](work.short)
        for label, run in _best_llama_server(peer, work, servers).items() if peer else ():
            runs[label][_LLAMA_CPP] = run
        result.peers = [name for name in runs[_BULK] if name != OURS]
        for label, name, run in turns(arguments.rounds, runs):
            texts = work.short if label in (_SINGLE, _SERVED_ALONE) else work.texts
            result.add(label, "texts/s", name, _rate(run, texts))
    return result
