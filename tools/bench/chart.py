"""A result as a bar chart in SVG. Each row has its own scale, unless it names a shared one."""

from html import escape
from statistics import median

from .report import OURS, Result, number

_WIDTH, _LEFT, _LONGEST, _BAR = 760, 270, 330, 20
_COLOURS = {OURS: "#1565c0", "limit": "#d5d9de"}
_OTHER_COLOUR = "#8a939d"


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def draw(title: str, result: Result) -> str:
    parts, y = [_text(16, 26, title, 'font-weight="bold"')], 46
    for label, row in result.rows.items():
        parts.append(_text(16, y + 14, label, 'font-weight="bold"'))
        alike = [row, *(r for r in result.rows.values() if row.scale and r.scale == row.scale)]
        scale = _LONGEST / max(max(values) for r in alike for values in r.series.values())
        for name in (OURS, *row.others()):
            values = row.series[name]
            low, high = _LEFT + min(values) * scale, _LEFT + max(values) * scale
            caption = f"{number(median(values))} {row.unit}"
            if name != OURS:
                caption += f" (ours: {median(row.ratios(name)):.2f}x)"
            parts += (
                _text(_LEFT - 8, y + 14, name, 'text-anchor="end"'),
                f'<rect x="{_LEFT}" y="{y + 2}" width="{median(values) * scale:.1f}" '
                f'height="{_BAR - 4}" fill="{_COLOURS.get(name, _OTHER_COLOUR)}"/>',
                f'<path d="M{low:.1f} {y + _BAR / 2}H{high:.1f}" stroke="#222"/>',
                _text(high + 6, y + 14, caption, 'font-size="11"'),
            )
            y += _BAR
        y += 14
    for note in result.notes or ["Bars are medians. Lines span the rounds."]:
        parts.append(_text(16, y + 8, note, 'font-size="11"'))
        y += 14
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 6}" '
        'font-family="sans-serif" font-size="13" fill="#222">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
