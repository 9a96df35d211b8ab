"""Decides how many tokens to draft, and how many of those to verify.

A draft is worth verifying if its chance of being accepted is above its price: the tokens that the
engine would make anyway in the time that its row adds to the step. Times and chances are both
learnt as requests run.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hw_plugin.features.speculation.cost import StepCost

# What a network's rate of acceptance keeps of its observations after each step, and what it fades
# to. That is hopeful, or a costly network would never be tried, and so never be found to be good.
_MEMORY, _HOPED_ACCEPTANCE = 0.99, 0.9
# A draft pass as a share of a step, before any has run.
_HOPED_PASS_SHARE = 0.2
# The most drafts in one step, which bounds the memory of its logits.
_MOST_IN_ALL = 64
# A network's draft is graded by its probability, in this many bands.
BANDS = 8


class Rate:
    """A rate of acceptance, estimated from recent drafts."""

    accepted = tried = 0.0

    def estimate(self, prior: float, weight: float) -> float:
        """Returns the rate, with `prior` counted as `weight` more drafts."""
        return (self.accepted + weight * prior) / (self.tried + weight)

    def observe(self, accepted: bool) -> None:
        self.accepted += accepted
        self.tried += 1

    def fade(self, kept: float) -> None:
        self.accepted *= kept
        self.tried *= kept


class Guess(NamedTuple):
    token: int
    grade: Hashable  # Guesses of one grade share a rate of acceptance.
    chance: float  # That it is accepted, if the drafts before it are.


@dataclass
class Proposal:
    """One request's drafts."""

    name: str
    room: int  # The most drafts that it could use.
    usual: float = 0  # The chance of a network's draft that has not been made yet.
    tokens: list[int] = field(default_factory=list)
    # For each token, the chance that it and all those before it are accepted.
    chances: list[float] = field(default_factory=list)
    # For each token, every guess that was made at its place, since all of them can be scored.
    guesses: list[Sequence[Guess]] = field(default_factory=list)

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def add(self, guesses: Sequence[Guess]) -> None:
        """Appends the likeliest of these guesses."""
        best = max(guesses, key=lambda guess: guess.chance)
        self.chances.append(self.chance * best.chance)
        self.tokens.append(best.token)
        self.guesses.append(guesses)

    def cut(self, count: int) -> None:
        del self.tokens[count:], self.chances[count:], self.guesses[count:]


@dataclass
class Prices:
    """What drafts cost in the coming step, in tokens. Every rank gets the same, and so agrees."""

    rows: list[float]  # Of verifying 0, 1, 2 and more drafts.
    passes: list[float]  # Of a draft pass for 0, 1, 2 and more requests.
    # The chance of a network's draft by its band: for greedy requests, and then for the rest.
    bands: Sequence[float] = ()
    at_once: bool = False  # Whether one pass makes all of a request's drafts.
    taken: int = 0  # The drafts of the requests that the network is not asked about.

    def least(self) -> float:
        """Returns the chance below which a draft can hardly pay for its row."""
        return min((price / count for count, price in enumerate(self.rows) if count), default=1)

    def best(self, chances: Sequence[float]) -> list[int]:
        """Returns the indices of the chances that are worth a row."""
        order = sorted(range(len(chances)), key=chances.__getitem__, reverse=True)
        gains = accumulate((chances[i] for i in order), initial=0.0)
        profits = [gain - price for gain, price in zip(gains, self.rows, strict=False)]
        return order[: profits.index(max(profits))]

    def worth_extending(self, proposals: Sequence[Proposal], depth: int) -> list[Proposal]:
        """Returns the proposals with `depth` drafts that are worth another draft pass.

        It looks several passes ahead, since a step's second row may cost more than its fourth.
        """
        able = [p for p in proposals if len(p.tokens) == depth < p.room]
        able.sort(key=lambda p: p.chance * p.usual, reverse=True)
        rows = self.rows[self.taken + sum(len(p.tokens) for p in proposals) :]
        best, most = 0, 0.0
        for ahead in range(1, max((p.room for p in able), default=0) - depth + 1):
            gain = 0.0
            for count, own in enumerate(able[: max(len(rows) - 1, 0) // ahead], 1):
                more = min(ahead, own.room - depth)
                gain += own.chance * sum(own.usual ** (n + 1) for n in range(more))
                drafting = self.passes[count] * (1 if self.at_once else ahead)
                profit = gain - rows[count * ahead] + rows[0] - drafting
                if profit > most:
                    best, most = count, profit
        return able[:best]


class Budget:
    def __init__(self) -> None:
        self.cost, self.pass_share = StepCost(), _HOPED_PASS_SHARE
        self.drafts_at_once = False
        self._by_grade: defaultdict[Hashable, Rate] = defaultdict(Rate)
        self._network = Rate()
        # Recent steps' expected tokens and their time, both as multiples of a plain step's.
        self._gain, self._time = 1.0, 1.0
        self._drafting_seconds = 0.0

    def guess(self, token: int, grade: Hashable, prior: float) -> Guess:
        """Returns a guess with the chance of its grade, which is `prior` until some are scored."""
        return Guess(token, grade, self._by_grade[grade].estimate(prior, 6))

    def band_chances(self) -> list[float]:
        priors = [0.25 + 0.75 * (band + 0.5) / BANDS for band in range(BANDS)] * 2
        return [self.guess(0, band, prior).chance for band, prior in enumerate(priors)]

    def usual_chance(self, own: Rate) -> float:
        """Returns the chance of a network's next draft, for the request whose rate is `own`."""
        own.fade(_MEMORY)
        return own.estimate(self._network.estimate(_HOPED_ACCEPTANCE, 2), 4)

    def learn(self, proposal: Proposal, drawn: Sequence[int], own: Rate) -> None:
        """Scores the guesses, verified or not, up to the first draft that was wrong."""
        for token, guesses, right in zip(proposal.tokens, proposal.guesses, drawn, strict=False):
            for guess in guesses:
                rate = self._by_grade[guess.grade]
                rate.fade(0.99)
                rate.observe(guess.token == right)
            if proposal.usual:
                own.observe(token == right)
                self._network.observe(token == right)
            if token != right:
                return

    @property
    def speedup(self) -> float:
        """The tokens of recent steps, over those of plain steps in the same time."""
        return max(self._gain / self._time, 1)

    def prices(self, requests: int, most_drafts: int) -> Prices:
        """Returns the prices for a step of so many requests. Call it once a step."""
        self._network.fade(_MEMORY)
        # A network that was timed in a bad spell is tried again in the end.
        self.pass_share -= 0.001 * max(self.pass_share - _HOPED_PASS_SHARE, 0)
        # Only a plain step can show what drafts add. The more they gain, the less that matters.
        if self.cost.doubt() > 0.05 + 0.1 * (self.speedup - 1):
            most_drafts = 0
        seconds = self.cost.seconds(requests + min(most_drafts, _MOST_IN_ALL))
        self._seconds = seconds.copy()
        self._plain = float(seconds[requests])
        self._rate = self.speedup * requests / self._plain
        seconds[requests + 1 :] *= self.cost.overhead()
        # A timing may be noisy, but no row saves time.
        rows = np.maximum.accumulate(seconds[requests:]) - self._plain
        passes = self._seconds[1 : requests + 1] * (self.pass_share * self._rate)
        return Prices(
            (rows * self._rate).tolist(), [0, *passes.tolist()], at_once=self.drafts_at_once
        )

    def observe_drafting(self, proposals: Sequence[Proposal], seconds: float) -> None:
        """Learns what a draft pass costs, from the time that a network took over these drafts."""
        depths = [len(proposal.tokens) for proposal in proposals]
        rows = [sum(own > depth for own in depths) for depth in range(max(depths, default=0))]
        if rows := rows[:1] if self.drafts_at_once else rows:
            share = seconds / float(self._seconds[rows].sum())
            # The first passes also build a graph, or catch up on a prompt.
            self.pass_share += (min(share, 3 * self.pass_share) - self.pass_share) / 4
            self._drafting_seconds = self.pass_share * float(self._seconds[rows].sum())

    def to_verify(
        self, proposals: Sequence[Proposal], prices: Prices, requests: int
    ) -> list[list[int]]:
        """Returns each proposal's drafts to verify in the next step. Call it once a step."""
        counts = [0] * len(proposals)
        owners = [n for n, proposal in enumerate(proposals) for _ in proposal.tokens]
        chances = [chance for proposal in proposals for chance in proposal.chances]
        best = prices.best(chances)
        for i in best:
            counts[owners[i]] += 1
        extra = prices.rows[len(best)] / self._rate + self._drafting_seconds
        self._gain += (1 + sum(chances[i] for i in best) / requests - self._gain) / 16
        self._time += (1 + extra / self._plain - self._time) / 16
        self._drafting_seconds = 0
        return [proposal.tokens[:count] for proposal, count in zip(proposals, counts, strict=True)]
