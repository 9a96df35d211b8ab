"""A scheduler profile as a chart: panels over a shared time axis."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# Each panel's title, and its columns. Prefill has hundreds of times as many tokens as decode.
_PANELS = {
    "Requests": ("waiting", "running"),
    "Prefill tokens": ("prefill_tokens",),
    "Decode tokens": ("decode_tokens",),
    "Seconds": ("step_s",),
    "Share in use": ("token_budget_usage", "batch_usage", "kv_usage"),
    "Events": ("admitted", "finished", "preempted"),
}


@matplotlib.rc_context({"svg.fonttype": "none"})
def draw(file: Path, title: str, columns: Mapping[str, Sequence[float]]) -> None:
    figure, times = Figure(figsize=(11, 11), layout="constrained"), columns["time_s"]
    facts = f"{len(times):,} steps, {sum(columns['preempted'])} preempted"
    if split := sum(columns["split"]):
        facts += f", {split:,} steps split"
    figure.suptitle(f"{title}: {facts}")
    panels = figure.subplots(len(_PANELS), sharex=True)
    for panel, (label, names) in zip(panels, _PANELS.items(), strict=True):
        for name in names:
            panel.step(times, columns[name], where="post", label=name, linewidth=1)
        panel.set(ylabel=label, yscale="log" if label == "Seconds" else "linear")
        panel.legend(loc="upper right")
    panels[-1].set_xlabel("Seconds since the start")
    figure.savefig(file)
