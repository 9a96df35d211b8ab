"""Counts the FLOPs and bytes of a workload, from the layers that the model really has."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import TypedDict

from hw_plugin.features.utilities.steps import LoggedStep, keys_seen
from hw_plugin.utilities.results import HfuInfo, Phase


class AttentionCost(TypedDict):
    flops: int  # For each key that a token sees.
    bytes: int  # Of one token's key and value.
    window: int | None


class ExpertsCost(TypedDict):
    flops: int  # For each token.
    bytes: int  # Of them all.
    chance: float  # That a token picks a given one.


class ModelCost(TypedDict):
    """One worker's part of the model."""

    layer_flops: int  # For each token.
    head_flops: int  # For each token that is sampled from.
    weight_bytes: int  # Read in each step.
    state_bytes: int  # Of one request's recurrent states, which each step reads.
    experts: list[ExpertsCost]
    attention: list[AttentionCost]
    uncounted: list[str]  # Matrices that are in no layer that we know.
    peak_flops: float
    peak_bytes_per_s: float


def _busy_seconds(steps: Sequence[LoggedStep]) -> float:
    """Returns the steps' total time, counting overlaps from pipeline parallelism once."""
    total, until = 0.0, -math.inf
    for step in steps:
        total += step.end - max(step.start, until)
        until = step.end
    return total


def _measured(
    steps: Sequence[LoggedStep], batch: int, input_len: int, output_len: int
) -> tuple[float | None, float | None]:
    """Returns the prefill and decode seconds, each None unless the steps match the workload."""
    prefills = [step for step in steps if step.prefill_tokens]
    decodes = [step for step in steps if step.decode_tokens]
    is_prefill = (
        not any(step.decode_tokens for step in prefills)
        and sum(step.prefill_tokens for step in prefills) == batch * input_len
        and sum(step.prefill_keys for step in prefills) == batch * keys_seen(0, input_len)
    )
    is_decode = len(decodes) == output_len - 1 > 0 and all(
        (step.prefill_tokens, step.decode_tokens, step.decode_keys) == (0, batch, batch * length)
        for length, step in enumerate(decodes, input_len + 1)
    )
    return (
        _busy_seconds(prefills) if is_prefill else None,
        _busy_seconds(decodes) if is_decode else None,
    )


def _pass_cost(part: ModelCost, tokens: float, sampled: float) -> tuple[float, float]:
    """The FLOPs and the bytes of one forward pass, without attention."""
    flops = tokens * part["layer_flops"] + sampled * part["head_flops"]
    size = part["weight_bytes"] + sampled * part["state_bytes"]
    for mixture in part["experts"]:
        flops += tokens * mixture["flops"]
        # As if tokens picked evenly and independently.
        size += (1 - (1 - mixture["chance"]) ** tokens) * mixture["bytes"]
    return flops, size


def utilisation(parts: Sequence[ModelCost], steps: Sequence[LoggedStep]) -> dict[str, float]:
    """Returns the shares of peak FLOPs and bandwidth that the steps used while they ran.

    The prompts in a step count as one sampled token.
    """
    flops = size = 0.0
    for step, part in itertools.product(steps, parts):
        prefill, decode = step.prefill_tokens, step.decode_tokens
        more_flops, more_bytes = _pass_cost(part, prefill + decode, bool(prefill) + decode)
        flops, size = flops + more_flops, size + more_bytes
        for layer in part["attention"]:
            window = layer["window"] or sys.maxsize
            read = min(step.decode_keys, decode * window)
            flops += (read + min(step.prefill_keys, prefill * window)) * layer["flops"]
            size += (read + prefill) * layer["bytes"]
    seconds = _busy_seconds(steps) or math.inf
    return {
        "arithmetic_utilization": flops / seconds / sum(part["peak_flops"] for part in parts),
        "bandwidth_utilization": size / seconds / sum(part["peak_bytes_per_s"] for part in parts),
    }


def hfu_info(
    parts: Sequence[ModelCost],
    steps: Sequence[LoggedStep],
    batch: int,
    input_len: int,
    output_len: int,
) -> HfuInfo:
    if uncounted := [name for part in parts for name in part["uncounted"]]:
        raise ValueError(f"This model's FLOPs cannot be counted: {uncounted[0]} is no known layer.")
    peak = sum(part["peak_flops"] for part in parts)
    read_rate = sum(part["peak_bytes_per_s"] for part in parts)

    def phase(start: int, end: int, passes: int, seconds: float | None) -> Phase:
        """Returns the cost of each request's tokens [start, end), sampling once in each pass."""
        flops = size = 0
        for part in parts:
            each = _pass_cost(part, batch * (end - start) // max(passes, 1), batch)
            flops, size = flops + round(passes * each[0]), size + round(passes * each[1])
            for layer in part["attention"]:
                keys = keys_seen(start, end, layer["window"])
                flops += batch * keys * layer["flops"]
                # A prefill need only write the cache. A decode reads it in every pass.
                size += batch * (keys if start else end) * layer["bytes"]
        return {
            "flops": flops,
            "bytes": size,
            "ideal_s": max(flops / peak, size / read_rate),
            "measured_s": seconds,
            "hfu": seconds and flops / seconds / peak,
            "bandwidth_utilization": seconds and size / seconds / read_rate,
        }

    prefill_s, decode_s = _measured(steps, batch, input_len, output_len)
    return {
        "peak_flops": peak,
        "peak_bytes_per_s": read_rate,
        "prefill": phase(0, input_len, 1, prefill_s),
        # The first token of the output comes from the prefill.
        "decode": phase(input_len, input_len + output_len - 1, output_len - 1, decode_s),
    }
