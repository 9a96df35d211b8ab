import random

from hw_plugin.features.utilities import steps


def test_keys_seen():
    rng = random.Random(0)
    for _ in range(200):
        start, count, window = rng.randint(0, 40), rng.randint(0, 40), rng.choice([None, 1, 7, 99])
        expected = sum(min(p + 1, window or 999) for p in range(start, start + count))
        assert steps.keys_seen(start, start + count, window) == expected
