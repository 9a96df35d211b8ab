"""Builds of the kernels that run in a process of their own."""

import os
import platform
import struct
import subprocess
from pathlib import Path

import torch
from torch.utils._python_dispatch import _disable_current_modes

from hw_plugin.native import library

ROOT = Path(__file__).parents[2]


def build(name, **variables):
    out = f"../build/{name}"
    options = [f"{key}={value}" for key, value in variables.items()]
    make = ["make", "-s", "-C", ROOT / "kernels", f"-j{os.cpu_count()}", f"OUT={out}", *options]
    subprocess.run([*make, "MAIN=../tests/kernels/runner.cpp", f"{out}/main"], check=True)
    return ROOT / "build" / name / "main"


def sanitized(name, **variables):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -Werror -Wno-psabi"
    return build(name, OPT="-O1", CXXFLAGS=flags, **variables)


def wide():
    """The tile shapes and the paired inputs of AVX-512 BF16, and AMX on top, in plain C++."""
    return sanitized("wide", ISAS="portable plain_amx", ISA_FLAGS="-DHW_WIDE -DHW_BF16_DOT")


def for_machine(machine):
    if machine == platform.machine():
        return build("strict", CXXFLAGS="-Werror")  # `make lint` has compiled nearly all of it.
    return build(machine, CXX=f"{machine}-linux-gnu-g++", CXXFLAGS="-Werror", LDFLAGS="-static")


def with_clang(machine):
    target = f"--target={machine}-linux-gnu"
    return build(f"clang-{machine}", CXX=f"clang++ {target}", CXXFLAGS="-Werror", LDFLAGS="-static")


def library_with(source):
    """The portable kernels and `source`, as a library."""
    path, flags = ROOT / "build" / f"{source.stem}.so", "-std=c++17 -fPIC -shared -pthread"
    objects = ROOT / "build/kernels"  # Those of the installed library.
    chosen = [*objects.glob("*.o"), *objects.glob("ops/*.o"), *objects.glob("simd/*-portable.o")]
    subprocess.run(
        ["g++", *flags.split(), f"-I{ROOT}/kernels", *chosen, source, "-o", path], check=True
    )
    return path


def _words(values):
    return struct.pack(f"{len(values) + 1}q", len(values), *values)


def _bytes(data):
    return struct.pack("q", len(data)) + data


class Remote:
    """A handler for library.diverted."""

    def __init__(self, *command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.best_isa = self._receive().decode()

    def _receive(self):
        header = self.process.stdout.read(8)
        assert header, f"the kernels crashed, with status {self.process.wait()}"
        return self.process.stdout.read(struct.unpack("q", header)[0])

    # Copying the buffers is no part of the code under test, so a dispatch mode must not see it.
    @_disable_current_modes()
    def __call__(self, name, arguments):
        words, buffers = [0, len(arguments)], {}
        for argument in arguments:
            encoded = library.encode([argument])
            if isinstance(argument, torch.Tensor):
                storage = argument.untyped_storage()
                whole = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                buffers.setdefault(storage.data_ptr(), (whole, []))[1].append(len(words) + 2)
                encoded[2] = argument.storage_offset() * argument.element_size()
            words += encoded
        message = [_bytes(name.encode() + b"\0"), _words(words), _words([len(buffers)])]
        message += (_bytes(whole.tobytes()) + _words(uses) for whole, uses in buffers.values())
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        error = self._receive()
        for whole, _ in buffers.values():
            whole[:] = memoryview(self._receive())
        if error:
            raise library.KernelError(error.decode())

    def close(self):
        self.process.stdin.close()
        self.process.stdout.close()
        assert self.process.wait() == 0
