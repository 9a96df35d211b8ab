"""A result as a bar chart. Each row has its own scale, unless it names a shared one."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from .harness import OURS, Result, number

_COLOURS = {OURS: "#1565c0", "limit": "#d5d9de"}


@matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9})
def draw(file: Path, title: str, result: Result) -> None:
    heights = [len(row.series) + 1 for row in result.rows.values()]
    figure = Figure(figsize=(8, 1 + sum(heights) / 4), layout="constrained")
    figure.suptitle(title)
    figure.supxlabel(
        "\n".join(result.notes or ["Bars are medians. Lines span the rounds."]), size=8
    )
    panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for panel, (label, row) in zip(panels, result.rows.items(), strict=True):
        for name in reversed((OURS, *row.others())):
            values, middle = row.series[name], median(row.series[name])
            spread = [[middle - min(values)], [max(values) - middle]]
            bars = panel.barh(name, middle, xerr=spread, color=_COLOURS.get(name, "#8a939d"))
            ratio = "" if name == OURS else f" (ours: {median(row.ratios(name)):.2f}x)"
            panel.bar_label(bars, [f"{number(middle)} {row.unit}{ratio}"], padding=4)
        alike = [row, *(r for r in result.rows.values() if row.scale and r.scale == row.scale)]
        longest = max(max(values) for r in alike for values in r.series.values())
        panel.set(xlim=(0, 1.45 * longest), xticks=[], frame_on=False)
        panel.set_title(label, loc="left", weight="bold", size=9)
    figure.savefig(file)
