"""Packs a weight from the rows that were copied into it, each in the format that it came in."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hw_plugin.config import slow_paths
from hw_plugin.formats.sources import Floats, Quantized, Selection, chunks
from hw_plugin.layers.linear import PackedWeight
from hw_plugin.native import formats, ops, pages, quantized
from hw_plugin.native.formats import Format, Packed, Part
from hw_plugin.native.quantized import Codes
from hw_plugin.weights.copies import Piece, Target


class Run(NamedTuple):
    """Neighbouring outputs of one matrix that come from one piece."""

    first: int
    piece: Piece
    rows: Tensor  # In the piece's source.
    selection: Selection | None = None  # None for floats.

    def floats(self, rows: Tensor) -> Tensor:
        return self.piece.source.floats(rows, self.piece.columns)


# Is shown each chunk of floats that has been rounded: its rows in the source, and their codes.
Observer = Callable[[Target, Run, Tensor, Codes], None]


def _runs(target: Target, outputs: Tensor) -> Iterator[Run]:
    """Yields the runs of the matrix made of these rows of the target, skipping rows of zeros."""
    numbers = target.piece_of_row[outputs]
    changes = (numbers[1:] != numbers[:-1]).nonzero()[:, 0] + 1
    for first, last in itertools.pairwise([0, *changes.tolist(), len(outputs)]):
        if piece := target.pieces[max(0, int(numbers[first]))]:
            source = piece.source
            selection = source.select(piece.columns) if isinstance(source, Quantized) else None
            yield Run(first, piece, target.source_row[outputs[first:last]], selection)


def _rounded(run: Run, bits: int, input_scales: Tensor | None = None, paired: bool = False) -> Run:
    # Two-level scales are smaller, but too coarse for 8-bit codes.
    two_level = bits < 8 and len(run.piece.columns) % quantized.TWO_LEVEL_INPUTS == 0
    paired = paired and bits == 8 and len(run.piece.columns) % (2 * quantized.GROUP) == 0

    def read(rows: Tensor) -> Codes:
        return quantized.quantize(run.floats(rows), bits, input_scales, two_level, paired)

    format = quantized.integer_format(bits, two_level)
    return run._replace(selection=Selection(format, read, None, input_scales))


def _round_floats(target: Target, runs: Sequence[Run]) -> Iterator[Run]:
    for bits, alike in itertools.groupby(runs, lambda run: None if run.selection else target.bits):
        group, sizes = list(alike), None
        # Wider codes gain little from scaled columns, and a table's rows are read with no product.
        if bits and bits < 6 and not hasattr(target.layer, "num_embeddings"):
            pieces = (run.floats(rows) for run in group for rows in chunks(run.rows, target.inputs))
            sizes = quantized.column_sizes(pieces, target.inputs)
        yield from (_rounded(run, bits, sizes, target.is_paired) if bits else run for run in group)


def _format(run: Run, dtype: torch.dtype) -> Format:
    if run.selection:
        return run.selection.format
    assert isinstance(run.piece.source, Floats)
    own = run.piece.source.weights.dtype
    # bfloat16 weights take only bfloat16 inputs.
    return formats.choose(own if own in (dtype, torch.float16) else torch.float32)


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and a.equal(b))


def _starts(runs: Sequence[Run], dtype: torch.dtype) -> Iterator[int]:
    """Yields the outputs where a new product must start, as the format or input map changes."""
    for a, b in itertools.pairwise(runs):
        if _format(a, dtype) != _format(b, dtype) or (
            a.selection and b.selection and not all(map(_same, a.selection[2:], b.selection[2:]))
        ):
            yield b.first


def _within(runs: Sequence[Run], first: int, last: int) -> Iterator[Run]:
    """Yields the runs clipped to outputs [first, last), and renumbered from `first`."""
    for run in runs:
        if len(rows := run.rows[max(0, first - run.first) : max(0, last - run.first)]):
            yield run._replace(first=max(0, run.first - first), rows=rows)


def _input_maps(selections: Sequence[Selection | None], inputs: int) -> list[Tensor | None]:
    """Returns a stack's `order` and `input_scales`, with each matrix's padded to the longest."""
    orders = [each.order if each else None for each in selections]
    scales = [each.input_scales if each else None for each in selections]
    width = max(inputs if order is None else len(order) for order in orders)

    def stack(given: Sequence[Tensor | None], default: Tensor, padding: int) -> Tensor | None:
        if all(row is None for row in given):
            return None
        rows = [default if row is None else row for row in given]
        return torch.stack([pad(row, (0, width - len(row)), value=padding) for row in rows])

    ones = torch.ones(inputs, dtype=torch.float32)
    return [stack(orders, torch.arange(inputs).int(), -1), stack(scales, ones, 1)]


def _pack_floats(out: Packed, runs: Sequence[Run], outputs: int, inputs: int) -> None:
    if len(runs[0].rows) == outputs:
        values = runs[0].floats(runs[0].rows)
    else:
        values = torch.zeros(outputs, inputs, dtype=out.format.dtype)
        for run in runs:
            values[run.first : run.first + len(run.rows)] = run.floats(run.rows)
    ops.pack(values, out)


def _pack_part(
    target: Target, matrices: Sequence[Sequence[Run]], outputs: int, observe: Observer | None
) -> Part:
    format = _format(matrices[0][0], target.parameter.dtype)
    order, scales = _input_maps([runs[0].selection for runs in matrices], target.inputs)
    shape, dtype = format.spec(outputs, target.inputs if order is None else order.shape[1])
    is_stack = target.parameter.dim() == 3
    (data,) = pages.allocate_all([((len(matrices), *shape), dtype)])
    if is_stack:  # pack_model moves any other, to lie end to end with the rest.
        pages.spread(data, len(matrices))
    for runs, matrix in zip(matrices, data, strict=True):
        if not runs[0].selection:
            _pack_floats(Packed(matrix, format), runs, outputs, target.inputs)
        for run in runs:
            first = run.first
            for rows in chunks(run.rows, run.piece.source.inputs) if run.selection else ():
                assert run.selection
                codes = run.selection.read(rows)
                records = -(-codes.codes[0].numel() // format.step_inputs)
                quantized.write(Packed(matrix[:, :records], format), first, codes)
                first += len(rows)
                if observe and isinstance(run.piece.source, Floats):
                    observe(target, run, rows, codes)
    stack = Packed(data, format, order, scales)
    return Part(stack if is_stack else stack.at(0), outputs)


def assemble(target: Target, outputs: Tensor, observe: Observer | None = None) -> PackedWeight:
    """Packs a target. `outputs`, [matrices, outputs], has the target's row for each output."""
    dtype, count = target.parameter.dtype, outputs.shape[1]
    matrices = [[*_round_floats(target, [*_runs(target, rows)])] for rows in outputs]
    starts = sorted({0, count}.union(*(_starts(runs, dtype) for runs in matrices)))
    parts = [[[*_within(runs, *ends)] for runs in matrices] for ends in itertools.pairwise(starts)]
    # The experts' kernel takes one format for all the gates, and one for all the up projections.
    if target.parameter.dim() == 3 and (
        starts not in ([0, count], [0, count // 2, count] * target.name.endswith("w13_weight"))
        or any(len({_format(runs[0], dtype) for runs in part}) > 1 for part in parts)
    ):
        slow_paths.note("A layer's experts differ in format, so they are all restored to 8 bits.")
        starts, parts = [0, count], [[[_rounded(run, 8) for run in runs] for runs in matrices]]
    sizes = (last - first for first, last in itertools.pairwise(starts))
    packed = [_pack_part(target, *each, observe) for each in zip(parts, sizes, strict=True)]
    return PackedWeight(target.parameter, packed)
