import random
from types import SimpleNamespace

from hw_plugin.utilities import steps


def test_keys_seen():
    rng = random.Random(0)
    for _ in range(200):
        start, count, window = rng.randint(0, 40), rng.randint(0, 40), rng.choice([None, 1, 7, 99])
        expected = sum(min(p + 1, window or 999) for p in range(start, start + count))
        assert steps.keys_seen(start, start + count, window) == expected


def test_the_history_is_bounded_and_counts_what_falls_out():
    log = steps.StepLog()
    output = SimpleNamespace(
        total_num_scheduled_tokens=1, num_scheduled_tokens={}, scheduled_new_reqs=[]
    )
    for _ in range(steps.HISTORY + 5):
        log.scheduled(None, output, 0.0)
        log.completed(output)
    assert (len(log.finished), log.dropped, log.finished[0].number) == (steps.HISTORY, 5, 5)
