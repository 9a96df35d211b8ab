"""The pure logic behind truncation, and the fields that the providers' clients can send."""

import itertools
import random

import pytest
from vllm.renderers import TokenizeParams

from hw_plugin.features.chat.truncation import Entry, _search

CONTEXT = 8000


def kept_of(entries):
    def tokens(kept):
        return sum(entries[n].bytes // 4 for n in kept if n >= 0)

    search = _search(entries, TokenizeParams(CONTEXT, None))
    try:
        kept = next(search)
        while True:
            kept = search.send(tokens(kept))
    except StopIteration as end:
        return [*end.value], tokens(end.value)


@pytest.mark.parametrize("seed", range(20))
def test_truncation_keeps_what_matters_and_seldom_moves_its_cut(seed):
    draw = random.Random(seed)
    entries, starts = [Entry("system", draw.randint(0, 12000))], []
    most_calls = draw.choice([0, 3, 60])
    while len(starts) < 150:
        question = len(entries)
        for role in ["user", *["tool"] * draw.randint(0, most_calls)]:
            entries.append(Entry(role, draw.randint(50, 600)))
            kept, tokens = kept_of(entries)
            assert tokens <= CONTEXT * 0.75
            assert {0, question, len(entries) - 1} <= {*kept}
            assert entries[kept[1]].role == "user"
            assert all(n - 1 in kept for n in kept if entries[n].role == "tool")
            starts.append(kept)
            entries.append(Entry("assistant", draw.randint(50, 400)))
    moves = sum(after[: len(before)] != before for before, after in itertools.pairwise(starts))
    assert 0 < moves < len(starts) / 4
