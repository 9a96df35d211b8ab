"""Decides how many tokens to draft, and how many of those to verify.

A draft is worth verifying if its chance of being accepted is above the tokens that the engine would
make anyway in the time that its row adds to the step. That time is measured at start-up, and the
chances are learnt as requests run. Nothing here reads a clock afterwards, so every tensor-parallel
rank makes the same decisions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

# A prior counts for this many observations.
_PRIOR_WEIGHT = 4
# What is kept of the observations after each step. As they fade, drafting is tried again.
_MEMORY = 0.99
_USUAL_ACCEPTANCE = 0.7


@dataclass
class Proposal:
    """One request's drafts."""

    slot: int  # Its row in the runner's per-request state.
    room: int  # The most drafts that it could use.
    tokens: list[int] = field(default_factory=list)
    # For each token, the drafter's own confidence as a small number, and the chance that this token
    # and all those before it are accepted.
    grades: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0


class Cost:
    """The seconds that a pass takes, by its rows. Beyond the measured ones it rises in a line."""

    def __init__(self, rows: Sequence[int], seconds: Sequence[float]) -> None:
        # A timing may be noisy, but a row is never free.
        self._rows, self._seconds = [0, *rows], [0, *np.maximum.accumulate(seconds)]
        self._slope = np.diff(self._seconds)[-1] / np.diff(self._rows)[-1]

    def __call__(self, rows: np.ndarray | int) -> np.ndarray:
        beyond = np.maximum(rows - self._rows[-1], 0)
        return np.interp(rows, self._rows, self._seconds) + beyond * self._slope


class _Rates:
    """Several rates of acceptance, each estimated from its recent drafts."""

    def __init__(self, count: int) -> None:
        self.counts = np.zeros((count, 2))  # Accepted, and tried.

    def estimate(self, index: int, prior: float) -> float:
        accepted, tried = self.counts[index].tolist()
        return (accepted + _PRIOR_WEIGHT * prior) / (tried + _PRIOR_WEIGHT)


class Budget:
    def __init__(self, priors: Sequence[float], max_requests: int, step: Cost, draft: Cost) -> None:
        """`priors` has the chance of a draft of each grade, before any has been seen."""
        self._priors, self.step_cost, self.draft_cost = priors, step, draft
        self._by_grade, self._by_request = _Rates(len(priors)), _Rates(max_requests)
        self._overall = _Rates(1)
        # Recent steps' expected tokens and their time, both as multiples of a plain step's.
        self._gain, self._time = 1.0, 1.0
        self._drafting_seconds = 0.0

    def add_request(self, slot: int) -> None:
        self._by_request.counts[slot] = 0

    def add_draft(self, proposal: Proposal, token: int, grade: int) -> None:
        chance = proposal.chance * self._by_grade.estimate(grade, self._priors[grade])
        proposal.tokens.append(token)
        proposal.grades.append(grade)
        proposal.chances.append(chance)

    def learn(self, proposal: Proposal, drawn: Sequence[int]) -> None:
        """Updates the acceptance rates. The last token drawn also tests one unverified draft."""
        for token, grade, right in zip(proposal.tokens, proposal.grades, drawn, strict=False):
            outcome = token == right, 1
            self._by_grade.counts[grade] += outcome
            self._by_request.counts[proposal.slot] += outcome
            self._overall.counts[0] += outcome

    def _best(self, chances: list[float], requests: int, rows: int, drafts: bool) -> np.ndarray:
        """Returns the indices of the candidates worth a row, and with `drafts` a draft pass."""
        order = np.argsort(np.negative(chances), kind="stable")
        counts = np.arange(len(chances) + 1)
        seconds = self.step_cost(rows + counts) + drafts * self.draft_cost(counts)
        rate = max(self._gain / self._time, 1) * requests / self.step_cost(requests)
        profit = np.cumsum([0, *np.take(chances, order)]) - rate * seconds
        return order[: profit.argmax()]

    def worth_extending(self, proposals: Sequence[Proposal], depth: int) -> list[Proposal]:
        """Returns the proposals with `depth` drafts that are worth another draft pass."""
        able = [p for p in proposals if len(p.tokens) == depth < p.room]
        if not able:
            return []
        usual = self._overall.estimate(0, _USUAL_ACCEPTANCE)
        chances = [p.chance * self._by_request.estimate(p.slot, usual) for p in able]
        rows = sum(1 + len(p.tokens) for p in proposals)
        chosen = [able[i] for i in self._best(chances, len(proposals), rows, drafts=True)]
        self._drafting_seconds += float(self.draft_cost(len(chosen)))
        return chosen

    def to_verify(self, proposals: Sequence[Proposal]) -> list[list[int]]:
        """Returns each proposal's drafts to verify in the next step. Call it once a step."""
        requests, counts = len(proposals), [0] * len(proposals)
        owners = [n for n, proposal in enumerate(proposals) for _ in proposal.tokens]
        chances = [chance for proposal in proposals for chance in proposal.chances]
        gain = time = 1.0
        if chances:
            best = self._best(chances, requests, requests, drafts=False).tolist()
            for i in best:
                counts[owners[i]] += 1
            gain += sum(chances[i] for i in best) / requests
            seconds = self.step_cost(requests + len(best)) + self._drafting_seconds
            time = float(seconds / self.step_cost(requests))
        self._gain += (gain - self._gain) / 16
        self._time += (time - self._time) / 16
        self._drafting_seconds = 0
        for rates in (self._by_grade, self._by_request, self._overall):
            rates.counts *= _MEMORY
        return [proposal.tokens[:count] for proposal, count in zip(proposals, counts, strict=True)]
