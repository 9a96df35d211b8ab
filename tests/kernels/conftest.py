"""Every test in this folder runs on every build of the kernels."""

import random
import re
import zlib

import pytest
import torch

from hw_plugin.config import settings
from hw_plugin.native import library
from tests.kernels import builds

# More than the machine may have cores, and odd, to shake out the sharing of work.
THREADS = settings.threads() or 3
BUILDS = [
    *(f"native-{isa}" for isa in library.supported_isas()),
    *(f"sanitized-{isa}" for isa in library.supported_isas()),
    "wide-avx512_bf16",
    "wide-plain_amx",
    "haswell-avx2",
    "cortex_a53-neon",
    "cortex_a76-neon_dot",
    "armv9-neon_bf16",
    "armv9-neon_i8mm",
    "clang_x86-avx2",
    "clang_arm-neon_bf16",
]
# `make test-full` alone has time for these. The sanitizers take minutes to compile each instruction
# set, so `make test` runs them on the wide builds only.
SLOW = [*BUILDS[-3:], *(build for build in BUILDS if build.startswith("sanitized"))]
# The machine and the processor, as qemu names them.
EMULATED = {
    "haswell": ("x86_64", "Haswell"),
    "cortex_a53": ("aarch64", "cortex-a53"),
    "cortex_a76": ("aarch64", "cortex-a76"),
    "armv9": ("aarch64", "max"),
    "clang_x86": ("x86_64", "Haswell"),
    "clang_arm": ("aarch64", "max"),
}
ISA_ROWS = re.findall(
    r"^ISA\((\w+), \w+, (\w+),", (builds.ROOT / "kernels/isas.def").read_text(), re.M
)
# These differ from another build only in their matrix products, attention's among them.
DERIVED = [name for name, base in ISA_ROWS if name != base]


def pytest_generate_tests(metafunc):
    chosen = []
    for build in BUILDS:
        kind, isa = build.split("-")
        products = metafunc.module.__name__.endswith(
            ("linear", "quantized", "compressed", "invariance", "attention")
        )
        if products or build == "wide-avx512_bf16" or isa not in DERIVED:
            marks = [pytest.mark.emulated] * (kind in EMULATED)
            if build in SLOW:
                marks = [pytest.mark.full]
            chosen.append(pytest.param(build, marks=marks))
    metafunc.parametrize("remote", chosen, indirect=True, scope="module")


def _start(kind, isa):
    if kind == "sanitized":
        isas = " ".join(reversed(library.supported_isas()))
        return builds.Remote(builds.sanitized(kind, ISAS=isas), isa, str(THREADS))
    if kind == "wide":
        return builds.Remote(builds.wide(), isa.replace("avx512_bf16", "portable"), str(THREADS))
    machine, cpu = EMULATED[kind]
    runner = (builds.with_clang if kind.startswith("clang") else builds.for_machine)(machine)
    remote = builds.Remote(f"qemu-{machine}", "-cpu", cpu, runner, isa, str(THREADS))
    assert remote.best_isa == isa.replace("i8mm", "bf16")  # qemu has no processor with only i8mm.
    return remote


@pytest.fixture(scope="module")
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
def set_threads(remote, request):
    """Changes the memory nodes, and the installed library's threads. Other builds keep theirs."""
    isa = request.node.callspec.params["remote"].split("-")[1]

    def change(threads, nodes=1):
        if not remote:
            library.configure(isa, threads)
        library.call("place_threads", None, nodes)

    yield change
    with library.diverted(remote):
        change(THREADS)


@pytest.fixture
def rng(request):
    seed = zlib.crc32(request.node.originalname.encode())
    torch.manual_seed(seed)
    return random.Random(seed)


@pytest.fixture(params=library.FLOAT_TYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param
