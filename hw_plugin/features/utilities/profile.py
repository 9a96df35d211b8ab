"""The scheduler profile: one row for each step, written as a CSV file and a chart."""

import csv
import secrets
import time
from collections import deque
from dataclasses import astuple, dataclass, fields
from importlib.util import find_spec
from statistics import fmean

from hw_plugin.config import settings
from hw_plugin.config.vllm_types import EngineCore
from hw_plugin.features.utilities.steps import LoggedStep
from hw_plugin.hooks.policy import Policy, Step, running_policy
from hw_plugin.utilities.results import Profile, ProfileStarted

MAX_ROWS = 100_000


@dataclass(slots=True)
class Row:
    time_s: float
    waiting: int
    running: int
    admitted: int
    preempted: int
    finished: int
    scheduled_tokens: int
    prefill_tokens: int
    decode_tokens: int
    token_budget_usage: float
    batch_usage: float
    kv_usage: float
    split: int = 0
    step_s: float = 0.0


COLUMNS = [field.name for field in fields(Row)]


class Profiler(Policy):
    hijacks = ("scheduler_profile",)
    is_recording = False

    def start(self) -> None:
        self.is_recording, self.dropped, self._start = True, 0, time.perf_counter()
        self.rows: deque[Row] = deque(maxlen=MAX_ROWS)
        self._in_flight: dict[Step, Row] = {}

    def stop(self) -> None:
        self.is_recording = False
        self.rows.clear()

    def before_schedule(self, step: Step) -> None:
        step.one_pass |= self.is_recording  # A profile has a row for each pass.

    def after_schedule(self, step: Step) -> None:
        if not self.is_recording:
            return
        scheduler, output = self.scheduler, step.output
        tokens, preempted = output.total_num_scheduled_tokens, len(output.preempted_req_ids or ())
        if not (tokens or preempted):
            return  # An engine that is waiting for something takes a thousand of these a second.
        work, (running, waiting) = LoggedStep.of(scheduler, step), scheduler.get_request_counts()
        running += len(step.unscheduled)
        row = self._in_flight[step] = Row(
            time_s=round(time.perf_counter() - self._start, 6),
            waiting=waiting,
            running=running,
            admitted=len(output.scheduled_new_reqs) + len(step.unscheduled),
            preempted=preempted,
            finished=len(step.unscheduled),
            scheduled_tokens=tokens,
            prefill_tokens=work.prefill_tokens,
            decode_tokens=work.decode_tokens,
            token_budget_usage=round(tokens / scheduler.max_num_scheduled_tokens, 6),
            batch_usage=round(running / scheduler.max_num_running_reqs, 6),
            kv_usage=round(scheduler.get_kv_cache_usage(), 6),
        )
        self.dropped += len(self.rows) == MAX_ROWS
        self.rows.append(row)

    def before_update(self, step: Step) -> None:
        self._finished_before = len(self.scheduler.finished_req_ids)

    def after_update(self, step: Step) -> None:
        if self.is_recording and (row := self._in_flight.pop(step, None)):
            row.finished += len(self.scheduler.finished_req_ids) - self._finished_before
            row.step_s = round(time.perf_counter() - self._start - row.time_s, 6)


def start_scheduler_profile(core: EngineCore) -> ProfileStarted:
    if (profiler := running_policy(core, Profiler)).is_recording:
        raise ValueError("A scheduler profile is already running. Stop it first.")
    profiler.start()
    return {"directory": str(settings.profile_dir())}


def _write(rows: list[Row], columns: dict[str, list[float]], rank: int) -> tuple[str, str | None]:
    folder = settings.profile_dir()
    name = f"scheduler-{time.strftime('%Y%m%d-%H%M%S')}-rank{rank}-{secrets.token_hex(4)}"
    table, chart = folder / f"{name}.csv", folder / f"{name}.svg"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with table.open("x", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *map(astuple, rows)])
        if can_draw := find_spec("matplotlib"):
            from hw_plugin.features.utilities import profile_chart

            profile_chart.draw(chart, f"Scheduler profile, rank {rank}", columns)
    except OSError as error:
        raise OSError(
            f"Cannot write the profile under {folder} (HW_PLUGIN_PROFILE_DIR): {error.strerror}. "
            "The recording is kept, and goes on. Make that folder writable, and stop again."
        ) from error
    return str(table), str(chart) if can_draw else None


def _mark_splits(core: EngineCore, rows: list[Row]) -> tuple[int, int]:
    """Marks the steps that the workers ran in halves, and returns the split and whole counts."""
    ran = [row for row in rows if row.scheduled_tokens]
    if ran and core.vllm_config.parallel_config.use_ubatching:
        history: list[bool] = core.collective_rpc("split_history")[0]
        for row, split in zip(ran[::-1], history[::-1], strict=False):
            row.split = int(split)
    count = sum(row.split for row in ran)
    return count, len(ran) - count


def stop_scheduler_profile(core: EngineCore) -> Profile:
    if not (recorded := running_policy(core, Profiler)).is_recording:
        raise ValueError("No scheduler profile is running. Call start_scheduler_profile first.")
    rows = list(recorded.rows)
    split, whole = _mark_splits(core, rows)
    profile: Profile = {
        "csv": None,
        "chart": None,
        "summary": {},
        "steps": len(rows),
        "split_steps": split,
        "whole_steps": whole,
        "dropped": recorded.dropped,
        "message": "No step ran during the profile, so nothing was written.",
    }
    if rows:
        columns = {name: [getattr(row, name) for row in rows] for name in COLUMNS}
        table, chart = _write(rows, columns, core.vllm_config.parallel_config.data_parallel_index)
        profile["csv"], profile["chart"] = table, chart
        remedy = "" if chart else " For a chart too, install the package's `charts` extra."
        profile["message"] = f"Wrote {len(rows)} steps.{remedy}"
        for name, values in columns.items():
            profile["summary"][name] = {
                "min": min(values),
                "mean": fmean(values),
                "max": max(values),
            }
    recorded.stop()
    return profile
