"""torch's general operators, lowered to kernels, against torch itself."""

import pytest
import torch
import torch.nn.functional as F

from hw_plugin.graph import eager
from hw_plugin.native.library import KernelError

CASES = {
    "powers": lambda x, n: (x**2, x**3, x.abs() ** x.abs().sqrt(), 2**x, (x * x + 1).rsqrt()),
    "logarithms": lambda x, n: (
        x.exp(),
        x.abs().log(),
        x.abs().log1p(),
        F.softplus(x * 9),
        x.erf(),
    ),
    "expm1": lambda x, n: (x.expm1(), (x / 1024).expm1()),
    "rounding": lambda x, n: (x.floor(), x % -0.75, x // 0.25, (x * 4).long(), 1 - x, 1 / x),
    "tests": lambda x, n: (x > 0.5, x <= x[:1], x != x[..., :1], (x >= 0) & ~(n == 2) | (n < 0)),
    "choices": lambda x, n: (torch.where(n > 0, x, 2.0), x.masked_fill(x > 0, -torch.inf)),
    "bounds": lambda x, n: (x.clamp(-0.5, 1), x.clamp(min=x[:1]), torch.min(x, x[..., :1])),
    "in place": lambda x, n: (
        x.clone().clamp_(0, 1),
        x.clone().zero_(),
        n.clone().add_(n, alpha=2),
    ),
    "activations": lambda x, n: (x.sigmoid(), F.gelu(x, approximate="tanh"), x.relu(), n.cos()),
    "integers": lambda x, n: (n * (2**40 + 1) + 1, n % 3, n // -2, n.abs(), -n, n.int(), n / 2),
    "bits": lambda x, n: (n & ~4, n | n[:1], ~n, n.int() << 30, n >> 1, n.clone().bitwise_or_(9)),
    "mixed types": lambda x, n: (n * x, n + 0.5, (n > 0) * x, x.bool(), n.to(x.dtype)),
    "sums": lambda x, n: (x.sum(1), x.mean(-1, True), x.sum((0, 2)), (n > 0).sum(-2), x.mean()),
    "spreads": lambda x, n: (x.var(-1), x.std(1, keepdim=True, correction=0), x.norm(dim=-1)),
    "extremes": lambda x, n: (x.amax(1), n.amin(-1), x.max(), *x.max(-1, True), x.argmin(1)),
    "top": lambda x, n: (x.topk(3).values, x.topk(2, 1, largest=False).values),
    "softmax": lambda x, n: (x.softmax(-1), x.softmax(1, dtype=torch.float32)),
    "gather": lambda x, n: (x.gather(2, n.abs()), x.scatter(2, n.abs()[..., :1], 7.0)),
    "one hot": lambda x, n: (F.one_hot(n.abs(), 6),),
    "index": lambda x, n: (x[0, 0][n], x[:, n[0, 0] % 2], n.index_select(2, n[0, 0].abs())),
    "joins": lambda x, n: (torch.stack([x, x * 2], -1), torch.cat([x, n], 1), x.repeat(2, 1, 3)),
    "pad": lambda x, n: (F.pad(x, (1, 2, 0, 1), value=3), x.repeat_interleave(2, -1)),
    "new": lambda x, n: (
        torch.arange(3, 9, 2),
        torch.zeros(3),
        x.new_full((2,), 5),
        torch.ones_like(n),
    ),
    "shallow product": lambda x, n: (x[..., :2] @ x[:, :2],),
}


@pytest.fixture
def never_on_torch(monkeypatch):
    def only_views(operator, args, kwargs):
        assert operator.is_view or "empty" in operator.__name__ or "view" in operator.__name__
        return operator(*args, **kwargs)

    monkeypatch.setattr(eager, "run_on_torch", only_views)
    monkeypatch.setattr(eager, "_is_exact_on_torch", lambda *_: False)


@pytest.mark.usefixtures("never_on_torch")
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_against_torch(rng, dtype, layout):
    x, n = torch.randn(3, 4, 37).to(dtype), torch.randint(-5, 6, (3, 4, 37))
    if layout == "transposed":
        x, n = (y.mT.contiguous().mT for y in (x, n))
    tolerance = 4 * torch.finfo(dtype).eps + 1e-5
    for name, case in CASES.items():
        with torch.inference_mode():
            expected = case(x, n)
            with eager.Lowered():
                found = case(x, n)
        for ours, theirs in zip(found, expected, strict=True):
            limit = tolerance if theirs.is_floating_point() else 0
            absolute = limit * (1e-3 if name == "expm1" else 1)
            torch.testing.assert_close(
                ours, theirs, rtol=limit, atol=absolute, msg=f"{name}: {{}}".format
            )


def test_nan_spreads_and_a_bad_index_raises():
    x = torch.tensor([[1.0, torch.nan, 3.0]])
    with torch.inference_mode(), eager.Lowered():
        found = x.amax(1), x.clamp(0, 2)[:, 1], x.max(1).values, x.softmax(1)[:, 0]
        with pytest.raises(KernelError, match="index 3 is outside"):
            x.gather(1, torch.tensor([[3]]))
    assert torch.cat(found).isnan().all()
