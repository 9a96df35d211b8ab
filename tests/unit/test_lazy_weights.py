"""Whatever a model's loader does with a weight, it gets what the floats would have given."""

import random

import pytest
import torch

from hw_plugin.formats.lazy import LazyWeight
from hw_plugin.formats.sources import Floats
from hw_plugin.weights.copies import CopyRecorder, Target


def lazy(values):
    return LazyWeight.of(Floats(values), values.shape, values.dtype)


def some_operation(rng, shape):
    dim = rng.randrange(len(shape))
    size, other = shape[dim], rng.randrange(len(shape))
    start, order = rng.randrange(size), torch.randperm(size)
    return rng.choice(
        [
            lambda x: x.narrow(dim, start, size - start),
            lambda x: x.transpose(dim, other).contiguous(),
            lambda x: x.chunk(2, dim)[-1],
            lambda x: x.index_select(dim, order),
            lambda x: x.unsqueeze(dim - len(shape)).squeeze(dim),
            lambda x: x.unflatten(dim, (2 - size % 2, -1)),
            lambda x: x.flatten(min(dim, other), max(dim, other)),
            lambda x: torch.cat([x, x.flip(dim)], other),
            lambda x: torch.stack([x, x], dim),
            lambda x: x.unbind(dim)[start] if x.dim() > 1 else x,
            lambda x: x.to(torch.float64).data,
            lambda x: x.clone().mul_(2),
        ]
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_chain_of_operations(mode):
    rng, still_lazy = random.Random(0), 0
    with mode():
        for _ in range(300):
            expected = torch.randn(*[rng.choice([2, 4, 6]) for _ in range(rng.randint(2, 3))])
            weight = lazy(expected)
            for _ in range(4):
                operation = some_operation(rng, expected.shape)
                weight, expected = operation(weight), operation(expected)
            assert torch.equal(weight + 0, expected)
            if isinstance(weight, LazyWeight) and (turned := weight.along_last()) is not None:
                still_lazy += 1
                assert turned.axis == turned.dim() - 1 and torch.equal(turned + 0, expected)
    assert still_lazy > 60


@torch.no_grad()
def test_copies_are_only_noted_until_the_parameter_is_read():
    parameter = torch.nn.Parameter(torch.full((2, 6, 4), torch.nan))
    target, complete = Target("weight", torch.nn.Module(), parameter), []
    first, second = torch.randn(4, 6), torch.randn(2, 4)
    with CopyRecorder([target], complete.append):
        parameter.data[0].copy_(lazy(first).T)
        parameter[1, 0:4:2].copy_(second)
        parameter[1, 1:4:2].data.fill_(0)
        assert not complete
        parameter[1, 4:].copy_(lazy(second))
    assert complete == [target] and parameter.isnan().all()
    with CopyRecorder([target], complete.append):
        found = parameter * 1
    rows = [second[0], torch.zeros(4), second[1], torch.zeros(4), *second]
    assert torch.equal(found, torch.stack([first.T, torch.stack(rows)]))
