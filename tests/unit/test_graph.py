"""Recording and replay, on plain functions of a [tokens, 8] tensor."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, rotate_half

from hw_plugin.graph.eager import Lowered
from hw_plugin.graph.fusion import fuse
from hw_plugin.graph.memory import Arena
from hw_plugin.graph.recorder import record
from hw_plugin.graph.replay import Graph
from hw_plugin.graph.trace import Uncapturable, extrapolate

torch.manual_seed(0)
WEIGHT, TABLE, MATRIX = torch.randn(8), torch.randn(2, 8), torch.randn(8, 8)


@torch.inference_mode()
def trace(function, tokens):
    return fuse(record(lambda x: [function(x)], [torch.zeros(tokens, 8)]))


@torch.inference_mode()
def check(function):
    first, second = trace(function, 2), trace(function, 3)
    assert extrapolate(first, second, 38) == trace(function, 40)
    graph = Graph(first, second, range(2, 41), Arena())
    inputs = [torch.randn(tokens, 8) for tokens in (5, 5, 40, 2, 17)]
    # All replays come first, to show that one does not overwrite the result of another.
    results = [graph.replay(len(x), [x])[0] for x in inputs]
    torch.testing.assert_close(results, [function(x.clone()) for x in inputs], atol=1e-4, rtol=1e-4)
    for x, result in zip(inputs, results, strict=True):
        assert torch.equal(result, lowered(function)(x.clone()))
    return graph, [getattr(step, "name", None) for step in first.steps[1:]]


def lowered(function):
    def run(x):
        with Lowered():
            return function(x)

    return run


def in_place(x):
    y = x + 1
    y[:, :4] *= x[:, 4:]
    y[:, 4:] = x[:, :4]
    return y.div_(3)


NATIVE = {
    "in place": in_place,
    "broadcasts": lambda x: (x * WEIGHT - x[:, :1]) / torch.tensor(3.0),
    "literal changed in place": lambda x: x + torch.tensor([1.0] * 8).mul_(2),
    "types": lambda x: (x.bfloat16() + WEIGHT).half().float(),
    "cat": lambda x: torch.cat([x[:, 5:], -x[:, :5]], -1).clone(),
    "cat of tokens": lambda x: torch.cat([x, TABLE, x]),
    "activations": lambda x: F.gelu(x).tanh().sigmoid().cos() + F.silu(x).relu().sin(),
    "layer norm": lambda x: F.layer_norm(x + x * x, (8,), WEIGHT, WEIGHT),
    "linear": lambda x: F.linear(x + 1, MATRIX, WEIGHT),
    "matmul": lambda x: (x + 1) @ MATRIX * 2,
    "index that a kernel computes": lambda x: MATRIX[(x.sigmoid() * 7).long()].sum(1),
    "powers": lambda x: F.softplus(x[:, 1:]) + x[:, :7].abs().pow(x[:, 1:].tanh()),
    "sized by tokens": lambda x: x + torch.arange(len(x))[:, None] + torch.zeros(len(x), 8),
    "masked in place": lambda x: (x * 2).clamp_(0, 1).masked_fill_(x > 1, 5) + 1,
    "transposed": lambda x: (x.T * 2).contiguous().T.softmax(-1),
    "integer index": lambda x: TABLE[(x[:, 0] > 0).long()],
    "routing": lambda x: (
        x.softmax(-1).gather(1, x.topk(2).indices) * F.one_hot(x.argmax(1), 8)[:, :2]
    ),
    "norm": lambda x: (x - x.mean(-1, True)) * (x.pow(2).mean(-1, True) + 1).rsqrt(),
    "pairs": lambda x: torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1),
}
BROKEN = {
    "two results": lambda x: torch.add(*x.sort(-1)),
    "function that we lack": lambda x: F.mish(x[:, 1:]) + x[:, :7].atan2(x[:, 1:].tanh()),
    "in place on torch": lambda x: (x * 2).atan_().cumsum_(1) + 1,
}


@pytest.mark.parametrize("name", [*NATIVE, *BROKEN])
def test_replay_matches_eager(name):
    graph, _ = check((NATIVE | BROKEN)[name])
    assert bool(graph.breaks) == (name in BROKEN)


def test_random_programs_share_memory_safely():
    steps = [
        torch.add,
        torch.mul,
        lambda a, b: a.tanh() - b.flip(-1),
        lambda a, b: a.clone().add_(b),
    ]
    for seed in range(15):

        def program(x, seed=seed):
            rng, values = random.Random(seed), [x]
            for _ in range(20):
                values.append(rng.choice(steps)(*rng.choices(values, k=2)).tanh())
            return values[-1] + rng.choice(values)

        check(program)


def heads(x):
    return x.view(1, -1, 2, 4).transpose(1, 2), x[None, :, :4].cos(), x[None, :, 4:].sin()


def test_transformers_rotary_embedding_becomes_one_kernel():
    def rotate(x):
        q, cos, sin = heads(x)
        return apply_rotary_pos_emb(q, q, cos, sin)[0].transpose(1, 2).reshape(-1, 8)

    assert check(rotate)[1] == ["activation"] * 2 + ["rotate_halves"] * 2


def test_no_fusion_where_a_part_is_used_again_or_the_pattern_differs():
    def reused(x):
        q, cos, sin = heads(x)
        straight = q * cos[:, None]
        return straight + rotate_half(q) * sin[:, None] + straight

    def unswapped(x):
        q, cos, sin = heads(x)
        return q * cos[:, None] + torch.cat([-q[..., :2], q[..., 2:]], -1) * sin[:, None]

    assert "rotate_halves" not in check(reused)[1] + check(unswapped)[1]


def swallowed(x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x[0].tolist()[0],
        lambda x: x * float(x.numpy().sum()),
        lambda x: x[x[:, 0] > 0],
        lambda x: x.nonzero(),
        lambda x: x if torch.equal(x, -x) else -x,
        swallowed,
    ],
)
def test_dependence_on_data_is_caught(function):
    with pytest.raises(Uncapturable):
        trace(function, 3)


def test_computing_on_a_step_input_is_caught():
    lengths = torch.ones(3)
    with pytest.raises(Uncapturable, match="attention metadata"):
        record(lambda: [lengths[1:] + 1], metadata=[lengths])


@torch.inference_mode()
def test_tracing_reads_no_unwritten_memory_and_changes_no_lasting_memory():
    seen, lasting = [], torch.ones(8)

    @torch.library.custom_op("test_graph::look", mutates_args=())
    def look(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.clone())
        return x.clone()

    def function(x):
        lasting.clamp_(max=0).atan_()
        return look(x + 1)

    for _ in range(5):
        torch.full((50, 8), torch.nan)  # Freed at once, for the trace to be given.
        trace(function, 50)
    assert not torch.cat(seen).any()
    assert lasting.all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.inference_mode()
def test_an_operator_on_torch_gives_a_row_the_same_bits_in_any_batch(dtype):
    function = lowered(lambda x: F.mish(x).abs().rsqrt().pow(0.7) + F.softplus(x))
    x = torch.randn(300, 7).to(dtype)
    assert torch.equal(function(x), torch.cat([function(row) for row in x.split(1)]))


def test_state_in_python_and_sizes_that_are_not_linear_show_as_different_traces():
    counter = itertools.count()
    for function in (lambda x: x * next(counter), lambda x: x * torch.tensor(next(counter))):
        assert trace(function, 3) != trace(function, 3)
    for function in (lambda x: x[:, None] * x, lambda x: x / len(x) ** 0.5, lambda x: x[:16] * 2):
        assert extrapolate(trace(function, 2), trace(function, 3), 38) != trace(function, 40)
