"""A scheduler profile as one self-contained SVG: panels over a shared time axis."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

_LEFT, _WIDTH, _HEIGHT, _GAP, _TOP = 60, 900, 120, 44, 76
_BLUE, _ORANGE, _GREEN, _RED = "#1565c0", "#ef8a00", "#2e7d32", "#d32f2f"
_DURATIONS = "Step duration"
# The bottom of that panel, in seconds.
_SHORTEST = 1e-3
# A title, and the columns drawn, each with its legend and colour.
_PANELS = (
    ("Requests", (("waiting", "waiting", _ORANGE), ("running", "running", _BLUE))),
    # Apart, because a step has hundreds of times as many of the first.
    ("Prefill tokens", (("prefill_tokens", "prefill", _ORANGE),)),
    ("Decode tokens", (("decode_tokens", "decode", _BLUE),)),
    (_DURATIONS, (("step_s", "logarithmic", _GREEN),)),
    (
        "Share in use",
        (
            ("token_budget_usage", "token budget", _ORANGE),
            ("batch_usage", "batch", _BLUE),
            ("kv_usage", "KV blocks", _GREEN),
        ),
    ),
    ("Events", (("admitted", "admitted", _BLUE), ("finished", "finished", _GREEN))),
)

Columns = Mapping[str, Sequence[float]]


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _by_pixel(pixels: Sequence[int], values: Sequence[float]) -> dict[int, float]:
    """The highest value in each column of pixels, so that a spike of one step still shows."""
    highest: dict[int, float] = {}
    for pixel, value in zip(pixels, values, strict=True):
        highest[pixel] = max(value, highest.get(pixel, 0))
    return highest


def _logarithmic(seconds: float) -> float:
    return math.log(max(seconds / _SHORTEST, 1))


def _panels(columns: Columns, pixels: Sequence[int]) -> Iterator[str]:
    for index, (title, series) in enumerate(_PANELS):
        top = _TOP + index * (_HEIGHT + _GAP)
        bottom = top + _HEIGHT
        is_time = title == _DURATIONS
        most = max(10 * _SHORTEST if is_time else 1, *(max(columns[name]) for name, *_ in series))
        scale = _logarithmic if is_time else float
        yield _text(_LEFT, top - 8, title, 'font-weight="bold"')
        yield f'<path d="M{_LEFT} {top}V{bottom}h{_WIDTH}" fill="none" stroke="#999"/>'
        yield _text(_LEFT - 6, bottom, "1 ms" if is_time else "0", 'text-anchor="end"')
        label = "100%" if title == "Share in use" else f"{most:g}"
        label = f"{most:.2g} s" if is_time else label
        yield _text(_LEFT - 6, top + 10, label, 'text-anchor="end"')
        for place, (name, legend, colour) in enumerate(series):
            yield _text(_LEFT + 130 + place * 120, top - 8, f"■ {legend}", f'fill="{colour}"')
            points = _by_pixel(pixels, columns[name]).items()
            heights = ((x, scale(value) / scale(most) * _HEIGHT) for x, value in points)
            path = "".join(f"H{x}V{bottom - height:.1f}" for x, height in heights)
            yield (
                f'<path d="M{_LEFT} {bottom}{path}h3V{bottom}" stroke="{colour}" '
                f'fill="{colour}" fill-opacity="{0.35 if name == "waiting" else 0.08}"/>'
            )


def draw(title: str, columns: Columns) -> str:
    times = columns["time_s"]
    span = max(times[-1] - times[0], 1e-6)
    pixels = [_LEFT + round((time - times[0]) / span * _WIDTH) for time in times]
    bottom = _TOP + len(_PANELS) * (_HEIGHT + _GAP) - _GAP
    preempted = sum(columns["preempted"])
    facts = f"{len(times):,} steps. Up to {max(columns['waiting'])} requests waiting."
    parts = [
        _text(_LEFT, 24, title, 'font-weight="bold" font-size="16"'),
        _text(_LEFT, 44, facts),
        _text(_LEFT + 360, 44, f"{preempted} preempted (red lines)", f'fill="{_RED}"')
        if preempted
        else _text(_LEFT + 360, 44, "None preempted."),
        *_panels(columns, pixels),
    ]
    if split := sum(columns["split"]):
        whole = sum(map(bool, columns["scheduled_tokens"])) - split
        parts.append(_text(_LEFT + 620, 44, f"{split:,} steps split in two, {whole:,} whole."))
    for x, count in _by_pixel(pixels, columns["preempted"]).items():
        if count:
            parts.append(f'<path d="M{x} {_TOP}V{bottom}" stroke="{_RED}" stroke-width="1.5"/>')
    for tick in range(7):
        label = f"{times[0] + span * tick / 6:.2f} s"
        parts.append(_text(_LEFT + _WIDTH * tick / 6, bottom + 18, label, 'text-anchor="middle"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _WIDTH + 40}" '
        f'height="{bottom + 32}" font-family="sans-serif" font-size="13" fill="#222">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
