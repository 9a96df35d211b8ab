"""The pure logic behind long waits and stored responses."""

import random
import time

import pytest

from hw_plugin.features.long_waits.prefill_progress import Mark, seconds_left
from hw_plugin.features.stored_responses.response_store import Store


def test_the_store_drops_the_least_recently_used_and_the_old():
    store = Store(most_bytes=30)
    for name in "abc":
        store.put(name, name.encode() * 10)
    store.get("a")
    store.put("d", b"d" * 10)
    store.put("huge", bytes(31))
    assert [name for name in ("a", "b", "c", "d", "huge") if store.get(name)] == ["a", "c", "d"]
    brief = Store(seconds=0.01)
    brief.put("a", b"a")
    time.sleep(0.02)
    assert brief.get("a") is None


@pytest.mark.parametrize("seed", range(20))
def test_the_time_left_is_exact_where_attention_grows_with_the_context(seed):
    draw = random.Random(seed)
    linear, square = draw.uniform(0.001, 0.1), draw.uniform(0, 1e-5)
    *places, total = sorted(draw.sample(range(40_000), draw.randint(4, 9)))
    *marks, end = (Mark(n, linear * n + square * n * n) for n in (*places, total))
    assert seconds_left(marks, total) == pytest.approx(end.time - marks[-1].time)
