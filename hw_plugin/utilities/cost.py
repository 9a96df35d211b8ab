"""Counts the FLOPs and bytes of a workload, from the layers that the model really has."""

import math
from collections.abc import Sequence
from typing import TypedDict

from hw_plugin.utilities.results import HfuInfo, Phase
from hw_plugin.utilities.steps import Step, keys_seen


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


def _busy_seconds(steps: Sequence[Step]) -> float:
    """Steps overlap under pipeline parallelism."""
    total, until = 0.0, -math.inf
    for step in steps:
        total += step.end - max(step.start, until)
        until = step.end
    return total


def _measured(
    steps: Sequence[Step], batch: int, input_len: int, output_len: int
) -> tuple[float | None, float | None]:
    """The time of the prefill and of the decode, each if the steps are that workload's."""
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


def hfu_info(
    parts: Sequence[ModelCost], steps: Sequence[Step], batch: int, input_len: int, output_len: int
) -> HfuInfo:
    if uncounted := [name for part in parts for name in part["uncounted"]]:
        raise ValueError(f"This model's FLOPs cannot be counted: {uncounted[0]} is no known layer.")
    peak = sum(part["peak_flops"] for part in parts)
    read_rate = sum(part["peak_bytes_per_s"] for part in parts)

    def phase(start: int, end: int, passes: int, seconds: float | None) -> Phase:
        """Each request's tokens [start, end), in so many passes, each of which samples a token."""
        flops = size = 0
        for part in parts:
            flops += batch * ((end - start) * part["layer_flops"] + passes * part["head_flops"])
            size += passes * (part["weight_bytes"] + batch * part["state_bytes"])
            for mixture in part["experts"]:
                tokens = batch * (end - start)
                flops += tokens * mixture["flops"]
                # As if tokens picked evenly and independently.
                unread = (1 - mixture["chance"]) ** (tokens / max(passes, 1))
                size += round(passes * (1 - unread) * mixture["bytes"])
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
