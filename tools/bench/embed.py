"""Embeddings of texts of mixed lengths, beside sentence-transformers at its best."""

import argparse
import itertools
import random
from importlib.util import find_spec
from typing import Any

import torch
from vllm import LLM

from hw_plugin import Refusal
from hw_plugin.host import Host
from hw_plugin.native.machine import seconds

from .report import OURS, Result, rounds

_PEER = "sentence-transformers"
_TEXTS, _SHORTEST, _LONGEST = 1024, 4, 250
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_BATCHES = 8, 16, 32, 64, 128


def _texts(llm: LLM) -> list[str]:
    """Lengths are spread evenly on a log scale, from a query's to a passage's."""
    rng, tokenizer = random.Random(0), llm.get_tokenizer()
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    longest = min(_LONGEST, llm.model_config.max_model_len - 6)
    lengths = (_SHORTEST * (longest / _SHORTEST) ** rng.random() for _ in range(_TEXTS))
    return [" ".join(rng.choices(words, k=round(length))) for length in lengths]


def _best_peer(name: str, texts: list[str], result: Result) -> tuple[Any, int]:
    from sentence_transformers import SentenceTransformer

    models = {
        d: SentenceTransformer(name, device="cpu", model_kwargs={"dtype": d}) for d in _DTYPES
    }
    rates: dict[tuple[torch.dtype, int], float] = {}
    for dtype, batch in itertools.product(_DTYPES, _BATCHES):
        # On a type that the processor lacks, torch is many times slower at every batch size.
        few = texts[:32]
        if len(few) / seconds(models[dtype].encode, few) < max(rates.values(), default=0) / 10:
            rate = None
        else:
            rate = len(texts) / seconds(lambda: models[dtype].encode(texts, batch_size=batch))  # noqa: B023
            rates[dtype, batch] = rate
        result.details.setdefault(f"{_PEER}, {dtype}", {})[f"batch {batch}"] = rate
    dtype, batch = max(rates, key=rates.__getitem__)
    return models[dtype], batch


def measure(arguments: argparse.Namespace) -> Result:
    if not find_spec("sentence_transformers"):
        raise Refusal(f"This suite needs {_PEER}. Install the package's `bench` extra.")
    llm = LLM(
        arguments.model,
        runner="pooling",
        dtype=arguments.dtype,
        quantization=arguments.quantization,
        enable_prefix_caching=False,
    )
    texts, result = _texts(llm), Result()
    torch.set_num_threads(Host().threads())
    peer, batch = _best_peer(arguments.model, texts, result)
    runs = [
        (OURS, lambda: llm.embed(texts, use_tqdm=False)),
        (_PEER, lambda: peer.encode(texts, batch_size=batch)),
    ]
    llm.embed(texts, use_tqdm=False)
    for number, label in rounds(arguments.rounds, ["texts of mixed lengths"]):
        for name, run in reversed(runs) if number % 2 else runs:
            result.add(label, "texts/s", name, len(texts) / seconds(run))
    return result
