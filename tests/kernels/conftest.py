"""Every test in this folder runs on every build of the kernels."""

import random
import zlib

import pytest
import torch

from hw_plugin.native import library
from tests.kernels import builds

# More than the machine may have cores, and odd, to shake out the sharing of work.
THREADS = 3
BUILDS = [
    *(f"native-{isa}" for isa in library.supported_isas()),
    *(f"sanitized-{isa}" for isa in library.supported_isas()),
    "wide-avx512_bf16",
    pytest.param("haswell-avx2", marks=pytest.mark.emulated),
    pytest.param("arm-neon", marks=pytest.mark.emulated),
]


def _start(kind, isa):
    if kind == "sanitized":
        isas = " ".join(reversed(library.supported_isas()))
        return builds.Remote(builds.sanitized(kind, ISAS=isas), isa, str(THREADS))
    if kind == "wide":  # The tile shapes and the paired inputs of AVX-512 BF16, in plain C++.
        runner = builds.sanitized(kind, ISAS="portable", ISA_portable="-DHW_WIDE -DHW_BF16_DOT")
        return builds.Remote(runner, "portable", str(THREADS))
    machine, cpu = ("x86_64", "Haswell") if kind == "haswell" else ("aarch64", "cortex-a53")
    runner = builds.for_machine(machine)
    remote = builds.Remote(f"qemu-{machine}", "-cpu", cpu, runner, "best", str(THREADS))
    assert remote.best_isa == isa
    return remote


@pytest.fixture(scope="package", params=BUILDS)
def remote(request):
    kind, isa = request.param.split("-")
    if kind != "native":
        remote = _start(kind, isa)
        yield remote
        remote.close()
        return
    library.configure(isa, THREADS)
    yield None
    library.configure()


@pytest.fixture(autouse=True)
def _on_each_build(remote):
    with library.diverted(remote):
        yield


@pytest.fixture
def rng(request):
    seed = zlib.crc32(request.node.originalname.encode())
    torch.manual_seed(seed)
    return random.Random(seed)


@pytest.fixture(params=library.FLOAT_TYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param
