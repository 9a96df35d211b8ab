"""What every suite runs on: alternating rounds, their results, and the table that compares them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, TypeVar

from tqdm import tqdm

OURS = "hw-plugin"
Run = Callable[[], float]
Side = TypeVar("Side")


@dataclass
class Row:
    unit: str
    # One value a round, for us and for each thing that we are compared with.
    series: dict[str, list[float]] = field(default_factory=dict)
    scale: str | None = None  # Rows that name the same one are drawn to the same scale.
    point: tuple[str, int] | None = None  # The curve that it lies on, and its depth there.

    def ratios(self, other: str) -> list[float]:
        """Returns our value over `other`'s in each round, since the machine's speed drifts."""
        return [a / b for a, b in zip(self.series[OURS], self.series[other], strict=True)]

    def others(self) -> list[str]:
        return [name for name in self.series if name != OURS]


@dataclass
class Result:
    rows: dict[str, Row] = field(default_factory=dict)
    machine: dict[str, list[float]] = field(default_factory=dict)
    # Further figures for each row, from one run.
    details: dict[str, dict[str, float | None]] = field(default_factory=dict)
    notes: Sequence[str] = ()  # Lines that the figures must not be read without.
    peers: Sequence[str] = ()  # The series that are other engines.

    def best_peer(self, row: Row) -> str | None:
        ran = (name for name in self.peers if name in row.series)
        return max(ran, key=lambda name: median(row.series[name]), default=None)

    def add(self, label: str, unit: str, series: str, value: float) -> None:
        self.rows.setdefault(label, Row(unit)).series.setdefault(series, []).append(value)

    def race(self, rounds: int, unit: str, rows: Mapping[str, Mapping[str, Run]]) -> None:
        for label, name, run in turns(rounds, rows):
            self.add(label, unit, name, run())

    def add_limits(self, read_rate: float, peak: float) -> None:
        self.machine.setdefault("memory read rate, GB/s", []).append(read_rate / 1e9)
        self.machine.setdefault("arithmetic peak, GFLOP/s", []).append(peak / 1e9)

    def as_json(self) -> dict[str, Any]:
        rows = [
            {
                "label": label,
                "unit": row.unit,
                "rounds": row.series,
                "median": {name: median(values) for name, values in row.series.items()},
                "ratio": {name: median(row.ratios(name)) for name in row.others()},
                "best peer": self.best_peer(row),
            }
            for label, row in self.rows.items()
        ]
        return {"machine": self.machine, "rows": rows, "details": self.details, "notes": self.notes}


def turns(rounds: int, rows: Mapping[str, Mapping[str, Side]]) -> Iterator[tuple[str, str, Side]]:
    """Yields (label, name, side) for every side of every row, reversing sides in odd rounds."""
    steps = tqdm(
        [(number, label) for number in range(rounds) for label in rows], unit="row", leave=None
    )
    for number, label in steps:
        steps.set_description(f"round {number + 1} of {rounds}: {label}")
        sides = [*rows[label].items()]
        for name, side in reversed(sides) if number % 2 else sides:
            yield label, name, side


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _spread(values: list[float]) -> str:
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"


def _markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def table(result: Result) -> str:
    """Returns a Markdown table. A cell is the median, with the lowest and the highest round."""
    others = list(dict.fromkeys(name for row in result.rows.values() for name in row.others()))
    lines = [["", "unit", OURS, *(cell for name in others for cell in (name, f"x {name}"))]]
    for label, row in result.rows.items():
        lines.append([label, row.unit, _spread(row.series[OURS])])
        for name in others:
            known = name in row.series
            lines[-1] += (
                (_spread(row.series[name]), _spread(row.ratios(name))) if known else ("", "")
            )
    if len(result.peers) > 1:
        lines[0] += "best peer", "x best peer"
        for line, row in zip(lines[1:], result.rows.values(), strict=True):
            best = result.best_peer(row)
            line += (best, _spread(row.ratios(best))) if best else ("", "")
    blocks = [_markdown(lines)]
    if result.details:
        rows = [
            [label, *("" if value is None else number(value) for value in figures.values())]
            for label, figures in result.details.items()
        ]
        blocks.append(_markdown([["", *next(iter(result.details.values()))], *rows]))
    blocks.append("\n".join(f"{name}: {_spread(v)}" for name, v in result.machine.items()))
    return "\n\n".join(filter(None, [*blocks, "\n".join(result.notes)]))
