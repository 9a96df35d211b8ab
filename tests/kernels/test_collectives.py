"""One process plays every rank in turn. tests/unit/test_collectives.py has real ones."""

import pytest
import torch

from hw_plugin.native import ops
from hw_plugin.native.library import KernelError
from hw_plugin.parallel.shared_buffer import SharedBuffer, row_bytes
from tests.kernels.values import assert_close, strided


def buffers(ranks, capacity=4096):
    memory = torch.zeros(ranks, row_bytes(capacity), dtype=torch.uint8)
    return [SharedBuffer(memory, rank) for rank in range(ranks)]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_sums_and_gathers_with_two_in_flight(rng, dtype, ranks):
    group, waiting = buffers(ranks), []
    for _ in range(7):  # Round the ring of slots.
        shape = rng.randint(0, 9), rng.randint(1, 99)
        waiting.append([strided(rng, *shape, dtype=dtype) for _ in group])
        for buffer, x in zip(group, waiting[-1], strict=True):
            buffer.share(x)
        if len(waiting) == 2:
            parts, gathers = torch.stack(waiting.pop(0)), rng.random() < 0.3
            found = [b.join(torch.empty_like(parts if gathers else parts[0])) for b in group]
            assert_close(found[0], parts.double() if gathers else parts.double().sum(0), 1e-5)
            assert all(torch.equal(other, found[0]) for other in found)


def test_the_count_may_wrap_round():
    (buffer,) = buffers(1)
    buffer._memory[0].view(torch.int32)[[0, 16]] = -2
    for value in range(4):
        buffer.share(torch.full((1, 1), float(value)))
        assert buffer.join(torch.empty(1, 1), 0.0) == value


def test_misuse_raises():
    (one, two), x = buffers(2), torch.ones(2, 3)
    with pytest.raises(KernelError, match="nothing has been shared"):
        one.join(x)
    with pytest.raises(KernelError, match="larger than a slot"):
        one.share(torch.ones(1, 1025))
    with pytest.raises(KernelError, match="rank 2 is outside"):
        SharedBuffer(one._memory, 2).share(x)
    one.share(x)
    with pytest.raises(KernelError, match="rank 1 did not arrive"):
        one.join(x, 0.001)
    two.share(x[:1])
    with pytest.raises(KernelError, match="differ in size"):
        one.join(x)
    one.share(x)
    with pytest.raises(KernelError, match="already waiting"):
        one.share(x)


def test_shards_of_a_table_add_up_to_it(rng, dtype):
    table, ids = strided(rng, 50, 13, dtype=dtype), torch.randint(50, (2, 20))
    shards = [(ops.pack(table[first:][:20]), first, min(20, 50 - first)) for first in (0, 20, 40)]
    assert torch.equal(sum(ops.shard_rows(p, 13, ids, *held) for p, *held in shards), table[ids])
    with pytest.raises(KernelError, match="not in packed"):
        ops.shard_rows(shards[0][0], 13, ids, 0, 33)
