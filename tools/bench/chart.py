"""A result as a chart: of bars, or of rate against depth."""

import itertools
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from .harness import OURS, Result, Row, number

_COLOURS, _PEER = {OURS: "#1565c0", "limit": "#d5d9de"}, "#8a939d"


@matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9})
def draw(file: Path, title: str, result: Result) -> None:
    figure = _curves(result) if all(row.point for row in result.rows.values()) else _bars(result)
    figure.suptitle(title)
    figure.savefig(file)


def _curves(result: Result) -> Figure:
    curves: dict[str, dict[int, Row]] = {}
    for row in result.rows.values():
        assert row.point
        curves.setdefault(row.point[0], {})[row.point[1]] = row
    figure = Figure(figsize=(max(8, 4 * len(curves)), 3.5), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for panel, (label, rows) in zip(panels, curves.items(), strict=True):
        depths = sorted(rows)
        first = rows[depths[0]]
        for name, marker in zip((OURS, *first.others()), itertools.cycle("o.s^vD")):
            rates = [median(rows[depth].series[name]) for depth in depths]
            panel.plot(depths, rates, marker=marker, label=name, color=_COLOURS.get(name, _PEER))
        panel.set_xscale("log", base=2)
        panel.set_xticks(depths, [f"{depth:,}" for depth in depths])
        panel.set(ylim=(0, None), xlabel="tokens of prompt", ylabel=first.unit)
        panel.set_title(label, loc="left", weight="bold", size=9)
    panels[0].legend(frameon=False)
    return figure


def _bars(result: Result) -> Figure:
    """Draws a bar chart. Each row has its own scale, unless it names a shared one."""
    heights = [len(row.series) + 1 for row in result.rows.values()]
    figure = Figure(figsize=(8, 1 + sum(heights) / 4), layout="constrained")
    figure.supxlabel(
        "\n".join(result.notes or ["Bars are medians. Lines span the rounds."]), size=8
    )
    panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for panel, (label, row) in zip(panels, result.rows.items(), strict=True):
        for name in reversed((OURS, *row.others())):
            values, middle = row.series[name], median(row.series[name])
            spread = [[middle - min(values)], [max(values) - middle]]
            bars = panel.barh(name, middle, xerr=spread, color=_COLOURS.get(name, _PEER))
            ratio = "" if name == OURS else f" (ours: {median(row.ratios(name)):.2f}x)"
            panel.bar_label(bars, [f"{number(middle)} {row.unit}{ratio}"], padding=4)
        alike = [row, *(r for r in result.rows.values() if row.scale and r.scale == row.scale)]
        longest = max(max(values) for r in alike for values in r.series.values())
        panel.set(xlim=(0, 1.45 * longest), xticks=[], frame_on=False)
        panel.set_title(label, loc="left", weight="bold", size=9)
    return figure
