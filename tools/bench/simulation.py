"""How well a step would use more threads than this machine has.

The kernels cut a real step's work as they would for that many threads, then run the tasks one by
one and time each (kernels/recorder.h). Those times are scheduled by the pool's own rules.
"""

import random
from collections.abc import Sequence
from statistics import median

import torch
from vllm import LLM, SamplingParams, TokensPrompt

from hw_plugin import Refusal
from hw_plugin.native import library, machine

from .harness import OURS, Result, turns
from .workloads import Workload

OPERATOR, TASKS_IN_JOB, NANOSECONDS = range(3)  # The columns of a log.
MOST_ROWS = 1 << 22
NOTES = (
    "Simulated: each task was timed alone, on one core. This leaves out memory contention,",
    "and the time that threads take to meet at a barrier. Speed-ups are of the kernels alone.",
)


class Step:
    """One step of a workload, which can be run again and again on an engine in this process."""

    def __init__(self, llm: LLM, work: Workload) -> None:
        self._llm, self._work = llm, work
        block, length = llm.llm_engine.vllm_config.cache_config.block_size, work.prompt
        if work.decode:
            # The prefix cache holds the whole blocks, which leaves one token of each request.
            length = -(-length // block) * block + 1
        tokens, generator = range(llm.model_config.get_vocab_size()), random.Random(work.label)
        self._prompts: list[TokensPrompt] = [
            {"prompt_token_ids": generator.choices(tokens, k=length)} for _ in range(work.requests)
        ]
        for _ in range(2):  # The first fills the cache.
            self.seconds()

    def seconds(self) -> float:
        if not self._work.decode:
            self._llm.reset_prefix_cache()
        engine = self._llm.llm_engine
        temperature, top_p = (0.8, 0.95) if self._work.sampled else (0, 1)
        params = SamplingParams(max_tokens=1, temperature=temperature, top_p=top_p)
        for number, prompt in enumerate(self._prompts):
            engine.add_request(str(number), prompt, params)
        elapsed = 0.0
        while engine.has_unfinished_requests():
            elapsed += machine.seconds(engine.step)
        return elapsed

    def record(self, threads: int, buffer: torch.Tensor) -> tuple[torch.Tensor, float]:
        """Runs the step, and returns its task log and the seconds spent outside the kernels."""
        used = torch.zeros(1, dtype=torch.int64)
        library.call("start_recording", buffer, used, threads)
        try:
            elapsed = self.seconds()
        finally:
            library.call("stop_recording")
        if used > len(buffer):
            raise Refusal(f"'{self._work.label}' has too many tasks to record. Drop that row.")
        log = buffer[: int(used)].clone()
        return log, elapsed - int(log[:, NANOSECONDS].sum()) / 1e9


def _typical(logs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns each task's median time, so that one interruption does not stall all threads."""
    return torch.stack([*logs]).median(dim=0).values


def schedule(log: torch.Tensor, threads: int) -> torch.Tensor:
    """The nanoseconds that each row of a log adds to the step, on that many threads."""
    added = torch.empty(len(log), dtype=torch.int64)
    library.call("schedule", added, log, threads)
    return added


def _figures(log: torch.Tensor, threads: int, alone: float) -> dict[str, float | None]:
    added, tasks = schedule(log, threads), log[:, TASKS_IN_JOB]
    total = float(added.sum())
    return {
        "efficiency, %": 100 * alone / total / threads,
        "busy, %": 100 * float(log[:, NANOSECONDS].sum()) / total / threads,
        "one thread at work, %": 100 * float(added[tasks == 0].sum()) / total,
        "barriers": round(float((1 / tasks[tasks > 0].double()).sum())),
        "kernels, ms": total / 1e6,
    }


def measure(
    llm: LLM, works: Sequence[Workload], counts: Sequence[int], real: int, repeats: int
) -> Result:
    """Simulates each thread count. `real` is the actual count, timed too to check the method."""
    result, counts = Result(notes=NOTES), sorted({1, real, *counts})
    buffer = torch.ones(MOST_ROWS, 3, dtype=torch.int64)
    for work in works:
        step, measured = Step(llm, work), []
        records: dict[int, list[tuple[torch.Tensor, float]]] = {count: [] for count in counts}
        for _, _, count in turns(repeats, {work.label: {str(count): count for count in counts}}):
            records[count].append(step.record(count, buffer))
            if count == real:
                measured.append(step.seconds())
        logs = {count: _typical([log for log, _ in records[count]]) for count in counts}
        alone = float(logs[1][:, NANOSECONDS].sum())
        for count in counts[1:]:
            label, figures = f"{work.label}, {count} threads", _figures(logs[count], count, alone)
            speedup = alone / float(schedule(logs[count], count).sum())
            result.add(label, "x one thread", OURS, speedup)
            result.add(label, "x one thread", "limit", count)
            result.details[label] = figures | {
                "Python, ms": 1e3 * median(seconds for _, seconds in records[count]),
                "real step, ms": 1e3 * median(measured) if count == real else None,
            }
    return result
