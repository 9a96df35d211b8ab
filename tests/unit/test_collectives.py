"""Four real processes, told that they are on one, two, three or four hosts."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from hw_plugin.parallel import interleave
from hw_plugin.parallel.collectives import Collectives


def part(rank, rows, salt):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(
        -9, 9, (rows, 37), generator=torch.manual_seed(rank + 10 * salt)
    ).bfloat16()


def play(rank, hosts, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    group = Collectives(dist.group.WORLD, hosts[rank], 1024, overlaps=True)

    def reduce_many(salt):
        for rows in (1, 13, 40) * 5:  # The last is more than a slot holds.
            x = part(rank, rows, salt)
            assert torch.equal(group.all_reduce(x), sum(part(r, rows, salt) for r in range(4)))
            assert torch.equal(x, part(rank, rows, salt))

    reduce_many(0)
    rough = torch.randn(12, 37, generator=torch.manual_seed(rank)).bfloat16()
    by_row = torch.cat([group.all_reduce(row) for row in rough.split(1)])
    assert torch.equal(group.all_reduce(rough), by_row)
    interleave.alternate(
        [functools.partial(reduce_many, salt) for salt in (1, 2)], ThreadPoolExecutor(1)
    )
    if gathers := group.can_gather(x := part(rank, 40, 3)):
        assert torch.equal(group.side_by_side(x), torch.cat([part(r, 40, 3) for r in range(4)], 1))
    dist.barrier()
    return gathers


@pytest.mark.parametrize("hosts", ["aaaa", "aabb", "abac", "abcd"])
def test_all_reduce_alone_and_by_turns(hosts, tmp_path):
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        ranks = [pool.submit(play, rank, hosts, tmp_path / "store") for rank in range(4)]
        assert [rank.result(120) for rank in ranks] == [hosts == "aaaa"] * 4
