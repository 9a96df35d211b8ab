import pytest
import torch

from hw_plugin.config.model import TRAILER_BYTES
from hw_plugin.native import ops
from hw_plugin.native.library import KernelError
from tests.kernels.values import strided

BLOCK = 16


def paged(rng, *requests):
    """Returns a cache that holds each request's keys in scattered blocks, and its block table."""
    each = max(map(len, requests)) // BLOCK + 1
    table = torch.tensor(rng.sample(range(each * len(requests)), each * len(requests)))
    cache = requests[0].new_zeros(len(table), 1, BLOCK, requests[0].shape[1])
    for keys, blocks in zip(requests, table.view(-1, each), strict=True):
        places = torch.arange(len(keys))
        cache[blocks[places // BLOCK], 0, places % BLOCK] = keys
    return cache, table.view(-1, each)


def test_the_best_keys_are_chosen_and_of_equals_the_earlier(rng, dtype, set_threads):
    # Small whole numbers have exact scores, many of them equal.
    def whole(*shape):
        return torch.randint(-2, 3, shape).to(dtype)

    for heads, size, count, longest in (1, 5, 1, 40), (33, 16, 20, 70), (4, 24, 7, 1600):
        set_threads(rng.choice([1, 3]))
        keys, queries = [whole(longest, size), whole(count + 4, size)], [3, count + 2]
        query, weights = whole(sum(queries), heads, size), whole(sum(queries), heads)
        cache, table = paged(rng, *keys)
        batch = torch.tensor([0, 3, len(query)]), torch.tensor([*map(len, keys)]), table
        chosen = ops.choose_keys(count, query, weights, cache, *batch)
        pairs = zip(keys, queries, strict=True)
        seen = [own[: len(own) - back] for own, n in pairs for back in reversed(range(n))]
        for token, own in enumerate(seen):
            if len(own) > count:
                scores = weights[token].double() @ (query[token].double() @ own.double().T).relu()
                best = scores.sort(descending=True, stable=True).indices[:count]
                assert chosen[token].tolist() == sorted(best.tolist())


def test_the_choice_does_not_depend_on_the_chunk_and_takes_in_a_nan(rng, dtype):
    # Keys this alike have scores that only the order of their sums tells apart.
    keys = (torch.randn(24) + torch.randn(90, 24) * torch.finfo(dtype).eps).to(dtype)
    keys[50, 3] = torch.nan
    query, weights = strided(rng, 30, 20, 24, dtype=dtype), strided(rng, 30, 20, dtype=dtype)
    cache, table = paged(rng, keys)

    def choose(first, last):
        batch = torch.tensor([0, last - first]), torch.tensor([60 + last]), table
        return ops.choose_keys(40, query[first:last], weights[first:last], cache, *batch)

    whole = choose(0, 30)
    assert (whole == 50).any(1).all()
    for first, last in (0, 1), (29, 30), (4, 19):
        assert torch.equal(choose(first, last), whole[first:last])


@pytest.mark.parametrize(("heads", "eight_bits"), [(3, False), (20, False), (20, True)])
def test_a_token_attends_as_if_its_chosen_keys_were_the_only_ones(
    rng, dtype, heads, eight_bits, set_threads
):
    count, length, tokens = 100, 108, 12  # The first four tokens see all their keys.
    keys, query = torch.randn(length, 64).to(dtype), torch.randn(tokens, heads, 64).to(dtype)
    if eight_bits:
        held = torch.empty(1, 1, length, 64 + TRAILER_BYTES, dtype=torch.uint8)
        ops.write_kv(held, keys[:, None, 32:], keys[:, None, :32], torch.arange(length))
        keys = held[0, 0]
    sizes = range(length - tokens + 1, length + 1)
    own = [sorted(rng.sample(range(size), min(size, count))) for size in sizes]
    chosen = torch.tensor([[-9] * count] * 4 + own[4:], dtype=torch.int32)

    def attend(keys, rows, **options):
        cache, table = paged(rng, keys)
        out = torch.empty(len(query[rows]), heads, 32)
        batch = torch.tensor([0, len(out)]), torch.tensor([len(keys)]), table
        ops.attention(out, query[rows], cache, *batch, scale=0.2, **options)
        return out

    expected = torch.cat([attend(keys[own[t]], slice(t, t + 1)) for t in range(tokens)])
    for first, last in (0, 12), (11, 12), (3, 5), (7, 9):
        set_threads(rng.choice([1, 3, 64]))
        rows = slice(first, last)
        assert torch.equal(attend(keys[: 96 + last], rows, chosen=chosen[rows]), expected[rows])
    chosen[5, -1] = sizes[5]
    with pytest.raises(KernelError, match="no later than itself"):
        attend(keys, slice(0, 12), chosen=chosen)
