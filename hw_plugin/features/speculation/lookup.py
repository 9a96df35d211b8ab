"""Drafts that need no network: from the request's own text, and from earlier answers.

Tokens are held as a string with one character for each, so that Python's own search finds n-grams.
"""

import sys
from collections.abc import Hashable, Iterable

import numpy as np

from hw_plugin.features.speculation.budget import Budget, Guess, Proposal

# A longer match counts as this long.
LONGEST = 12
# The table remembers what followed contexts of these lengths.
_ORDERS = 4, 3, 2, 1
# An entry of the table has 64 bits: a count, a token, and the rest of its context's hash.
_COUNT_BITS, _TOKEN_BITS, _INDEX_BITS = 3, 21, 21
_MOST_VOTES, _CHECK_SHIFT = (1 << _COUNT_BITS) - 1, _COUNT_BITS + _TOKEN_BITS


def as_text(tokens: Iterable[int]) -> str:
    """Returns the tokens as characters. Only an image's placeholder can be too large for one."""
    return "".join([chr(min(token, sys.maxunicode)) for token in tokens])


def find_match(text: str, shortest: int, longest: int) -> tuple[int, int]:
    """Returns the end and length of the longest earlier copy of the text's end, or (0, 0).

    Of equally long copies, the latest wins.
    """
    end, length = len(text) - 1, shortest - 1
    while length < longest and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
        end, length = start + length + 1, length + 1
    return (end, length) if length >= shortest else (0, 0)


class Answers:
    """A hash table of the token that the model most often gave after each short context.

    A context's hash includes its scope, so no scope can read what another has written.
    """

    def __init__(self) -> None:
        self._entries = np.zeros(1 << _INDEX_BITS, np.int64).data

    def _read(self, scope: Hashable, context: str) -> tuple[int, int, int, int]:
        """Returns the context's index and check, and its token and votes, which are 0 if new."""
        check, index = divmod(hash((scope, context)) >> 4, 1 << _INDEX_BITS)
        found, rest = divmod(self._entries[index], 1 << _CHECK_SHIFT)
        return index, check, *divmod(rest if found == check else 0, 1 << _COUNT_BITS)

    def learn(self, scope: Hashable, text: str, count: int) -> None:
        """Records the text's last `count` tokens, by a running majority vote."""
        for place in range(len(text) - count, len(text)):
            right = ord(text[place])
            for order in _ORDERS:
                index, check, token, votes = self._read(scope, text[max(place - order, 0) : place])
                votes = min(votes + 1, _MOST_VOTES) if token == right else votes // 2
                entry = token << _COUNT_BITS | votes if votes else right << _COUNT_BITS | 1
                self._entries[index] = check << _CHECK_SHIFT | entry

    def recall(self, scope: Hashable, text: str) -> tuple[int, int, int]:
        """Returns a token, its votes and the length of the longest known context, or zeros."""
        for order in _ORDERS:
            _, _, token, votes = self._read(scope, text[-order:])
            if votes:
                return token, votes, order
        return 0, 0, 0


class Lookup:
    def __init__(self, budget: Budget, vocabulary: int, shortest: int, remembers: bool) -> None:
        self._budget, self._vocabulary, self._shortest = budget, vocabulary, shortest
        self.answers = Answers() if remembers else None

    def _guesses(self, scope: Hashable, text: str, is_greedy: bool) -> list[Guess]:
        end, length = find_match(text, self._shortest, max(self._shortest, LONGEST))
        copied = ord(text[end]) if length else -1
        known, votes, order = self.answers.recall(scope, text) if self.answers else (0, 0, 0)
        agree, guess = votes > 0 and copied == known, self._budget.guess
        guesses = []  # Their priors are near the rates on the tuning requests of `bench`.
        if 0 <= copied < self._vocabulary:
            grade = "copied", is_greedy, length, min(votes, 3) * agree, order > length
            evidence = length + min(votes, 3) * agree - agree
            guesses.append(guess(copied, grade, evidence / (evidence + 3)))
        if votes and not agree:
            grade = "known", is_greedy, order, min(votes, 4), length >= order
            guesses.append(guess(known, grade, (order + votes) / (40 if length >= order else 20)))
        return guesses

    def extend(
        self, proposal: Proposal, scope: Hashable, text: str, is_greedy: bool, least: float
    ) -> None:
        """Adds drafts until their chance falls below `least`. `text` is the request's so far."""
        text += as_text(proposal.tokens)
        while len(proposal.tokens) < proposal.room and proposal.chance >= least:
            if not (guesses := self._guesses(scope, text, is_greedy)):
                return
            proposal.add(guesses)
            text += chr(proposal.tokens[-1])
