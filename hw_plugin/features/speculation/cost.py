"""Learns how the time of a decode step grows with its rows, from the steps that the engine runs."""

import math

import numpy as np

# The logarithm of the time is taken to be linear in that of the rows, between these row counts.
_KNOTS = np.log([1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64, 1 << 30])
# The slopes there before any step has run. They are a little hopeful, so that drafts get tried.
_SLOPES = 0.12, 0.2, 0.3, 0.45, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95
_MOST_ROWS = 1 << 13
# Standard deviations, as shares of a step's time: of one timing, of the drift from one step to the
# next as contexts grow and other programs run, and of a slope before any step has run.
_NOISE, _DRIFT, _DOUBT = 0.04, 0.015, 0.25
# What has been learnt fades at this rate a step, so that a bad spell cannot end all drafting.
_FADING = 0.0005


class StepCost:
    """A Kalman filter on a step's log time: a level, a cost of having any drafts, and the slopes.

    The level follows the machine and the batch, so only neighbouring steps inform the rest.
    """

    def __init__(self) -> None:
        rows = np.log(np.arange(_MOST_ROWS + 1).clip(1))[:, None]
        spans = (rows - _KNOTS[:-1]).clip(0, np.diff(_KNOTS))
        self._terms = np.hstack([np.ones_like(rows), np.zeros_like(rows), spans])
        self._prior = np.array([0, 0.02, *_SLOPES])
        # Where rows cost more than was hoped, they do so at every count.
        shared = np.array([0, 0, *[_DOUBT] * len(_SLOPES)])
        self._doubt = np.outer(shared, shared) + np.diag(np.square(shared / 2))
        self._doubt[1, 1] = (_DOUBT / 4) ** 2
        self._state, self._covariance = self._prior.copy(), self._doubt.copy()
        self._requests, self._drafted = 0, np.zeros_like(self._prior)

    def observe(self, requests: int, drafts: int, seconds: float) -> None:
        """Learns from a step in which `requests` requests decoded, with `drafts` in all."""
        terms = self._terms[min(requests + drafts, _MOST_ROWS)].copy()
        terms[1] = drafts > 0
        self._drafted = terms - self._terms[min(requests, _MOST_ROWS)]
        error = math.log(seconds) - terms @ self._state
        if requests != self._requests:  # Another batch has other contexts, and so another level.
            self._state[0] += error
            self._covariance[0] = self._covariance[:, 0] = 0
            along = self._covariance @ terms
            self._covariance[0] = self._covariance[:, 0] = -along
            self._covariance[0, 0] = terms @ along + _NOISE**2
            self._requests = requests
            return
        self._prior[0] = self._state[0]
        self._state += _FADING * (self._prior - self._state)
        self._covariance += 2 * _FADING * self._doubt
        self._covariance[0, 0] += _DRIFT**2
        along = self._covariance @ terms
        variance = terms @ along + _NOISE**2
        limit = 2.5 * math.sqrt(variance)  # A step that the system interrupted says little.
        self._state += along * (min(max(error, -limit), limit) / variance)
        self._covariance -= np.outer(along, along / variance)

    def doubt(self) -> float:
        """Returns the standard deviation of what the last step's drafts added to its log time."""
        return math.sqrt(max(self._drafted @ self._covariance @ self._drafted, 0))

    def seconds(self, most_rows: int) -> np.ndarray:
        """Returns the times of steps with no drafts, by their rows, from 0 to `most_rows`."""
        return np.exp(self._terms[: most_rows + 1] @ self._state)

    def overhead(self) -> float:
        """Returns the factor by which a step takes longer if some of its rows are drafts."""
        return math.exp(self._state[1])
