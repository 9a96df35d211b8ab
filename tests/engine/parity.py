"""Parity: vLLM's log-probabilities against those of transformers, in float32, on the same tokens.

As a program, checks one model in a process of its own: python -m tests.engine.parity MODEL
"""

import contextlib
import functools
import random
import sys

import torch
import transformers as hf
from vllm import LLM, SamplingParams

from hw_plugin.config.model import halves_weights
from tests import support

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The mean and the worst difference allowed.
LIMITS = {torch.float32: (0.002, 0.02), torch.bfloat16: (0.04, 0.5), torch.float16: (0.01, 0.1)}
# Quantized products round their inputs to 8 bits of each group's largest, so most keep fewer bits
# than bfloat16 does.
QUANTIZED_LIMITS = 0.08, 1.0
# On the first token of a text, this model in bfloat16 is up to 0.67 out in transformers too.
LARGE, FIRST_TOKEN_LIMIT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 1.0
REASONER = "HuggingFaceTB/SmolLM3-3B"
TEXTS = [
    "Hello",
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "The history of computing is longer than the history of computing hardware. It includes "
    "methods meant for pen and paper, or for chalk and slate, with or without the aid of tables. "
    "Counting came first, then numerals, and much later the idea that a machine could follow",
]


@contextlib.contextmanager
def engine(model, **options):
    llm = LLM(str(model), **{"kv_cache_memory_bytes": 1 << 29} | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def on_runner(llm, function):
    return llm.collective_rpc(lambda worker: function(worker.model_runner))[0]


def graph_steps(llm):
    return on_runner(llm, lambda runner: dict(runner.graphs.steps))


def tower_blocks(runner):
    from hw_plugin.features.core.worker import Towers

    towers = runner.find(Towers)
    return towers and towers.blocks


def tower_calls(llm):
    return on_runner(llm, lambda runner: (blocks := tower_blocks(runner)) and dict(blocks.calls))


def graph_breaks(llm):
    return on_runner(llm, lambda runner: [b for graph in runner.graphs.all() for b in graph.breaks])


def _widened_layer_by_layer(model):
    """Computes what a float32 copy of a bfloat16 checkpoint would, in half the memory."""
    reference = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).eval()
    # These are mapped from the files, so Linux can drop them when memory is short.
    stored = {weight: weight.data for weight in reference.parameters()}

    def restore(module, *_):
        for weight in module.parameters(recurse=False):
            weight.data = stored[weight]

    for module in reference.modules():
        if [*module.parameters(recurse=False)]:
            module.register_forward_pre_hook(lambda module, _: module.float() and None)
            module.register_forward_hook(restore)
    return reference


@functools.lru_cache(1)
def _reference(model):
    if model in (LARGE, REASONER):
        return _widened_layer_by_layer(model)
    # Only the eager implementation applies soft caps, but it holds every score at once.
    attention = "sdpa" if model == SMOL else "eager"
    has_tower = hasattr(hf.AutoConfig.from_pretrained(model), "vision_config")
    kind = hf.AutoModelForImageTextToText if has_tower else hf.AutoModelForCausalLM
    return kind.from_pretrained(model, dtype=torch.float32, attn_implementation=attention).eval()


def _image_inputs(model, prompt, tokens):
    processor = hf.AutoProcessor.from_pretrained(model)
    picture = prompt["multi_modal_data"]["image"]
    given = dict(processor(text=prompt["prompt"], images=picture, return_tensors="pt"))
    (start,) = given.pop("input_ids").tolist()
    assert tokens[: len(start)] == start
    del given["attention_mask"]
    for name in given:
        if name.endswith("token_type_ids"):
            given[name] = torch.nn.functional.pad(given[name], (0, len(tokens) - len(start)))
    return given


@torch.no_grad()
def reference_logprobs(model, tokens, last=0, prompt=()):
    """Row i predicts token i + 1. With `last`, only that many rows from the end."""
    media = _image_inputs(model, prompt, tokens) if "multi_modal_data" in prompt else {}
    reference = _reference(str(model))
    logits = reference(torch.tensor([tokens]), logits_to_keep=last, use_cache=False, **media).logits
    return logits[0, -last:].log_softmax(-1)


def assert_parity(llm, outputs, dequantized=None, prompts=None):
    """Of the chosen tokens, and of the prompts' where they were asked for. Returns the mean.

    `prompts` are needed only for their images.
    """
    differences = []
    for output, prompt in zip(outputs, prompts or [()] * len(outputs), strict=True):
        (answer,) = output.outputs
        tokens = [*output.prompt_token_ids, *answer.token_ids]
        ours = [*(output.prompt_logprobs or [None])[1:], *answer.logprobs]
        model = dequantized or llm.model_config.model
        theirs = reference_logprobs(model, tokens[:-1], len(ours), prompt)
        rows = zip(tokens[-len(ours) :], ours, theirs, strict=True)
        gaps = [abs(found[token].logprob - expected[token]) for token, found, expected in rows]
        if llm.model_config.model == LARGE and len(ours) == len(tokens) - 1:
            assert gaps.pop(0) <= FIRST_TOKEN_LIMIT
        differences += gaps
    if llm.model_config.model in (LARGE, REASONER):
        _reference.cache_clear()  # Later tests need its gigabytes.
    mean, worst = torch.tensor(differences).mean(), torch.tensor(differences).max()
    print(f"parity over {len(differences)} tokens: mean {mean:.5f}, worst {worst:.5f}")
    halved = halves_weights(llm.model_config)
    dtype = torch.float16 if halved else llm.model_config.dtype
    mean_limit, worst_limit = QUANTIZED_LIMITS if dequantized else LIMITS[dtype]
    assert mean <= mean_limit
    assert worst <= worst_limit
    support.matched(getattr(llm, "llm_engine", llm).vllm_config)
    return mean


def bits(output):
    """All that a request's answer holds, for comparing exactly."""
    if not isinstance(output.outputs, list):
        return [torch.as_tensor(value).tolist() for value in vars(output.outputs).values()]
    rows = [*(output.prompt_logprobs or [None])[1:], *output.outputs[0].logprobs]
    scores = [[(token, found.logprob, found.rank) for token, found in row.items()] for row in rows]
    return list(output.outputs[0].token_ids), scores


def scored(max_tokens=24, **options):
    defaults = {"temperature": 0, "logprobs": 0, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **defaults | options)


def random_prompts(lengths, vocabulary=250):
    rng = random.Random(0)
    return [{"prompt_token_ids": rng.choices(range(3, vocabulary), k=n)} for n in lengths]


def check_texts(llm):
    assert_parity(llm, llm.generate(TEXTS, scored(prompt_logprobs=0), use_tqdm=False))


if __name__ == "__main__":
    with engine(sys.argv[1]) as started:
        check_texts(started)
        wrapped = on_runner(started, lambda runner: hasattr(runner.block_tables, "prepare"))
        print(f"block_tables applied: {wrapped}")
