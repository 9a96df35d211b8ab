import numpy as np
import pytest
import torch

from hw_plugin.native import library, ops
from hw_plugin.native.library import KernelError
from tests.kernels.values import assert_close, strided


def check_product(rng, dtype, rows, inputs, outputs):
    x = strided(rng, rows, inputs, dtype=dtype)
    weight = strided(rng, outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    bias = rng.choice([None, strided(rng, outputs, dtype=dtype)])
    out = ops.linear(x, ops.pack(weight), outputs, bias, rng.choice([dtype, torch.float32]))
    assert_close(out, x.double() @ weight.double().T + (0 if bias is None else bias), 1e-5)


def test_every_tile_height(rng, dtype):
    for rows in range(27):
        check_product(rng, dtype, rows, rng.randint(1, 90), rng.randint(1, 150))


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (1, 1283, 131),
        (2, 641, 70),
        (7, 320, 33),
        (13, 321, 17),
        (193, 40, 49),
        (770, 9, 20),
        (25, 33, 3500),
    ],
    ids=str,
)
def test_across_the_blocking(rng, dtype, shape):
    check_product(rng, dtype, *shape)


def test_one_bad_row_spoils_no_other(rng, dtype):
    packed = ops.pack(strided(rng, 20, 35, dtype=dtype))
    ops.linear(
        torch.full((9, 70), torch.nan, dtype=dtype), ops.pack(torch.ones(3, 70).to(dtype)), 3
    )
    x = strided(rng, 9, 35, dtype=dtype)
    x[4] = torch.inf
    assert ops.linear(x, packed, 20).isfinite().all(1).tolist() == [i != 4 for i in range(9)]


def test_rows_come_back_exactly(rng, dtype):
    for _ in range(10):
        weight = strided(rng, rng.randint(1, 70), rng.randint(1, 70), dtype=dtype)
        ids = torch.randint(len(weight), (2, 5), dtype=rng.choice([torch.int32, torch.int64]))
        assert torch.equal(ops.packed_rows(ops.pack(weight), weight.shape, ids), weight[ids])


def test_float16_weights_serve_float32_values_beyond_their_range(rng):
    weight, x = torch.randn(37, 45).half(), torch.randn(9, 45) * 1e6
    packed, ids = ops.pack(weight), torch.tensor([36, 0, 5])
    assert_close(ops.linear(x, packed, 37) / 1e6, x.double() @ weight.double().T / 1e6, 1e-5)
    assert torch.equal(ops.packed_rows(packed, (37, 45), ids, torch.float32), weight[ids].float())


def test_bad_calls_raise():
    packed, x = ops.pack(torch.ones(20, 8)), torch.ones(2, 8)
    for message, call in {
        "packed has shape": lambda: ops.linear(torch.ones(2, 9), packed, 20),
        r"not \[3, 8, 16\]": lambda: ops.linear(x, packed, 33),
        "one type": lambda: ops.linear(x, ops.pack(torch.ones(20, 8).bfloat16()), 20),
        "bias has shape": lambda: ops.linear(x, packed, 20, torch.ones(19)),
        "x must be float32": lambda: ops.linear(x.int(), packed, 20),
        "torch.float64": lambda: ops.linear(x.double(), packed, 20),
        "on meta": lambda: ops.linear(x.to("meta"), packed, 20),
        "id 20 is outside": lambda: ops.packed_rows(packed, (20, 8), torch.tensor([20])),
        "id -1 is outside": lambda: ops.packed_rows(packed, (20, 8), torch.tensor([-1])),
        "wrong number of arguments": lambda: library.call("linear", x),
        "argument 3 must be a tensor": lambda: library.call("linear", x, x, 1, 0, None, None, None),
        "contiguous": lambda: library.call(
            "linear", torch.ones(20, 2).T, x, *packed.operands(), None
        ),
    }.items():
        with pytest.raises(KernelError, match=message):
            call()


def test_the_limit_probes_do_the_work_that_they_claim(rng):
    result = torch.zeros(1, dtype=torch.int64)
    for streams in (1, 3, 8):
        words = torch.randint(2**31, (rng.randint(1, 9000),), dtype=torch.int32)
        library.call("read_memory", result, words, streams)
        assert int(result) == np.bitwise_xor.reduce(words.numpy())
    flops = []
    for rounds in (10, 30):
        library.call("multiply_add", result, torch.empty(1), rounds)
        flops.append(int(result))
    assert 0 < 3 * flops[0] == flops[1]
