"""The checkpoints that `hw-plugin quantize` writes. docs/quantized-checkpoints.md has the format.

A weight is stored as pieces, each of some of its rows. A tensor of a piece is named
WEIGHT:PIECE:FIELD. Everything else is as it was in the original checkpoint.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hw_plugin.config.features import refuse
from hw_plugin.formats.checkpoints.published import Stored, Weights
from hw_plugin.formats.lazy import LazyWeight
from hw_plugin.formats.sources import Blocked, pack_bits, take, unpack_bits
from hw_plugin.native.quantized import GROUP, Codes, integer_format

VERSION = 1


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    if (version := config.get("version")) != VERSION:
        yield f"version {version} of its format, which needs a later vllm-hw-plugin"


def piece(rows: Tensor, codes: Codes, bits: int, input_scales: Tensor | None) -> Stored:
    """Returns the tensors to save for a piece, except `shape`, which the caller adds."""
    assert codes.words is not None
    values = pad(codes.codes, (0, -codes.codes.shape[1] % GROUP))
    fields = {
        "rows": rows.int(),
        "low": values if bits == 8 else pack_bits(values & 15, 4),
        "high": pack_bits(values >> 4, bits - 4) if 4 < bits < 8 else None,
        "scales": codes.words,
        "multipliers": codes.bytes,
        "input_scales": input_scales,
    }
    return {name: field.clone() for name, field in fields.items() if field is not None}


def _source(fields: Stored, inputs: int) -> Blocked:
    width, multipliers = -(-inputs // GROUP) * GROUP, fields.get("multipliers")
    planes = [fields[name] for name in ("low", "high") if name in fields]
    bits = [8 * plane.shape[1] // width for plane in planes]

    def read(rows: Tensor) -> Codes:
        low, *high = (unpack_bits(take(x, rows), n) for x, n in zip(planes, bits, strict=True))
        scales = (x if x is None else take(x, rows) for x in (fields["scales"], multipliers))
        return Codes(low | high[0] << 4 if high else low, *scales)

    format = integer_format(sum(bits), multipliers is not None)
    return Blocked(format.name, inputs, read, fields.get("input_scales"))


def _weight(name: str, pieces: list[Stored], dtype: torch.dtype) -> Tensor:
    *shape, transposed = pieces[0]["shape"].tolist()
    rows = torch.cat([fields["rows"] for fields in pieces])
    is_whole = rows.sort().values.equal(torch.arange(torch.Size(shape[:-1]).numel()).int())
    refuse([(not is_whole, f"a checkpoint that lacks some of {name}", "Copy or quantize it again")])
    parts = [
        LazyWeight.of(_source(fields, shape[-1]), (len(fields["rows"]), shape[-1]), dtype)
        for fields in pieces
    ]
    weight = torch.cat([*parts]).index_select(0, rows.argsort()).view(shape)
    return weight.mT if transposed else weight


def weights(stored: Weights, config: dict[str, Any], dtype: torch.dtype) -> Weights:
    plain: Stored = {}
    pieces: dict[str, dict[str, Stored]] = {}
    for key, tensor in stored:
        if key.count(":") == 2:
            name, number, field = key.split(":")
            pieces.setdefault(name, {}).setdefault(number, {})[field] = tensor
        else:
            plain[key] = tensor
    for name in sorted({*plain, *pieces}):
        yield name, plain[name] if name in plain else _weight(name, [*pieces[name].values()], dtype)
