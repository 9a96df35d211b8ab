"""The start-up trial, which decides whether a processor's matrix instructions are used.

Each such instruction set is held against the next one down, for its results and its speed. The
verdicts are kept in vLLM's cache folder, for this processor and this build of the kernels.
"""

import hashlib
import json
import logging
import math
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from hw_plugin.host import Host

logger = logging.getLogger("vllm.hw_plugin")

# In the order of compare_speeds in kernels/trial.h.
TIMED = ("bfloat16 decode", "bfloat16 prefill", "4-bit prefill", "attention")
TIME_LIMIT = 20  # A trial takes about half a second.


@dataclass(frozen=True)
class Verdict:
    baseline: str
    fault: str | None = None  # Why its results cannot be trusted.
    speedups: list[float] = field(default_factory=list)

    @property
    def wins(self) -> bool:
        """Whether it is correct and faster. Kernels that it does not change may differ by noise."""
        gains = self.speedups
        return not self.fault and max(gains) >= 1.1 and min(gains) >= 0.85 and math.prod(gains) > 1

    def __str__(self) -> str:
        if self.fault:
            return f"rejected against {self.baseline}: {self.fault}"
        gains = ", ".join(f"{n} {gain:.2f}" for n, gain in zip(TIMED, self.speedups, strict=True))
        outcome = "and is faster" if self.wins else "but is not faster"
        return f"agrees with {self.baseline}, {outcome} ({gains})"


def compare(library: Path, candidate: str, baseline: str) -> Verdict:
    program = Path(__file__).with_name("trial_process.py")
    command = [sys.executable, "-I", "-S", str(program), str(library), candidate, baseline]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIME_LIMIT)
    if -done.returncode in (signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE):
        return Verdict(baseline, f"it crashed ({signal.strsignal(-done.returncode)})")
    done.check_returncode()
    fault, speedups = json.loads(done.stdout)
    return Verdict(baseline, fault and fault.removeprefix(f"{candidate}: "), speedups)


def _recall(path: Path) -> Verdict | None:
    try:
        verdict = Verdict(**json.loads(path.read_text()))
        str(verdict)  # It raises if the file has been damaged.
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return verdict


def _remembered(library: Path, candidate: str, baseline: str) -> Verdict:
    from vllm import envs

    key = hashlib.sha256(Host().processor().encode() + library.read_bytes()).hexdigest()[:16]
    path = Path(envs.VLLM_CACHE_ROOT, "hw_plugin", "trials", f"{candidate}-{baseline}-{key}.json")
    try:
        # Ranks start together. They must not time each other, and must all reach one verdict.
        with FileLock(path.with_suffix(".lock")):
            if not (verdict := _recall(path)):
                verdict = compare(library, candidate, baseline)
                path.write_text(json.dumps(asdict(verdict)))
            return verdict
    except OSError as error:
        logger.warning("The trial of the %s kernels will run at every start: %s", candidate, error)
        return compare(library, candidate, baseline)


def judge(library: Path, isas: Sequence[str], on_trial: Collection[str]) -> dict[str, Verdict]:
    """Returns a verdict on each of `isas`, given best first, that is in `on_trial`."""
    verdicts, baseline = {}, isas[-1]
    for isa in reversed(isas):
        if isa in on_trial:
            try:
                verdicts[isa] = _remembered(library, isa, baseline)
            except subprocess.SubprocessError as error:
                # The machine may only be short of time or memory, so this is not remembered.
                verdicts[isa] = Verdict(baseline, f"the trial did not finish ({error})")
        if isa not in verdicts or verdicts[isa].wins:
            baseline = isa
    return verdicts


def choose(isas: Sequence[str], verdicts: Mapping[str, Verdict], named: str | None = None) -> str:
    """Returns the best instruction set that passed. One the user `named` need only be correct."""
    return next(
        isa
        for isa in isas
        if not (verdict := verdicts.get(isa))
        or verdict.wins
        or (isa == named and not verdict.fault)
    )
