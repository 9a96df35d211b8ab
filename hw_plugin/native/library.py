"""Loads the kernels and calls them. kernels/api.h describes the call format."""

import ctypes
import functools
import itertools
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hw_plugin import Refusal
from hw_plugin.config import settings
from hw_plugin.host import Host
from hw_plugin.native import trial

PATH = Path(__file__).with_name("libkernels.so")

NONE, INT, FLOAT, INPUT, ROWS, SCRATCH, COLUMNS = range(7)
TILED = -1
MAX_DIMS = 4
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
TYPE_CODES = {
    dtype: code
    for code, dtype in enumerate(
        (*FLOAT_TYPES, torch.int32, torch.int64, torch.uint8, torch.bool), 8
    )
}


class KernelError(ValueError):
    """A kernel rejected its arguments."""


@dataclass(frozen=True)
class Input:
    """A placeholder in a program for an argument that is given on each run."""

    index: int


Handler = Callable[[str, Sequence[Any]], None]
_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError as error:
        raise Refusal(f"The kernels did not load ({error}). Reinstall vllm-hw-plugin.") from error
    library.hw_operator.restype = ctypes.c_int64
    library.hw_isas.restype = library.hw_configure.restype = ctypes.c_char_p
    library.hw_known_isas.restype = library.hw_format.restype = ctypes.c_char_p
    library.hw_isas_needing_trial.restype = library.hw_describe.restype = ctypes.c_char_p
    library.hw_format.argtypes = (ctypes.c_int64, ctypes.c_void_p)
    library.hw_configure.argtypes = (ctypes.c_char_p, ctypes.c_int64)
    library.hw_run.restype = ctypes.c_char_p
    library.hw_run.argtypes = (ctypes.c_void_p, ctypes.c_int64) * 2
    return library


def supported_isas() -> list[str]:
    """Returns the instruction sets that this processor runs, best first."""
    return _library().hw_isas().decode().split()


def _allowed_isas() -> list[str]:
    return settings.allowed_isas(_library().hw_known_isas().decode().split())


def candidate_isas() -> list[str]:
    """Returns the supported instruction sets that HW_PLUGIN_ISA allows, best first."""
    return [isa for isa in supported_isas() if isa in _allowed_isas()]


@functools.cache
def _judge(isas: tuple[str, ...]) -> dict[str, trial.Verdict]:
    return trial.judge(PATH, isas, _library().hw_isas_needing_trial().decode().split())


def verdicts() -> dict[str, trial.Verdict]:
    """Returns the start-up trial's verdict on each candidate instruction set that needs one."""
    return _judge(tuple(candidate_isas()))


def chosen_isa() -> str:
    named = _allowed_isas()[0] if settings.names_an_isa() else None
    return trial.choose(candidate_isas(), verdicts(), named)


def describe(kind: str) -> dict[str, list[str]]:
    """Returns what hw_describe says of each "operator" or each "enum", by its name."""
    lines = (line.split("|") for line in _library().hw_describe().decode().splitlines())
    return {name: lists for own, name, *lists in lines if own == kind}


def describe_formats() -> Iterator[tuple[str, torch.dtype, int, int, int]]:
    """Yields what hw_format says of each weight format, in the order of their tags."""
    types, values = {code: dtype for dtype, code in TYPE_CODES.items()}, (ctypes.c_int64 * 4)()
    for tag in itertools.count():
        if not (name := _library().hw_format(tag, values)):
            return
        yield name.decode(), types[values[0]], values[1], values[2], values[3]


def configure(isa: str | None = None, threads: int | None = None) -> None:
    """Sets the instruction set and threads. Until then, one thread runs, with no matrix units."""
    isa = isa or chosen_isa()
    if error := _library().hw_configure(isa.encode(), threads or Host().threads()):
        raise KernelError(error.decode())


@functools.cache
def operator_id(name: str) -> int:
    found = _library().hw_operator(name.encode())
    if found < 0:
        raise KernelError(f"There is no kernel named {name!r}")
    return found


def encode(arguments: Iterable[Any]) -> list[int]:
    words: list[int] = []
    for value in arguments:
        if isinstance(value, torch.Tensor):
            code = TYPE_CODES.get(value.dtype)
            if code is None or not value.is_cpu:
                raise KernelError(f"No kernel takes a {value.dtype} tensor on {value.device}")
            shape = value.shape
            words += (code, len(shape), value.data_ptr(), *shape, *value.stride())
        elif value is None:
            words.append(NONE)
        elif isinstance(value, int):
            words += (INT, value)
        elif isinstance(value, float):
            words += (FLOAT, *struct.unpack("q", struct.pack("d", value)))
        elif isinstance(value, Input):
            words += (INPUT, value.index)
        else:
            raise KernelError(f"No kernel takes a {type(value).__name__}")
    return words


def encode_call(name: str, *arguments: object) -> list[int]:
    """Encodes one kernel call. It holds addresses, so keep the tensors alive while it is in use."""
    return [operator_id(name), len(arguments), *encode(arguments)]


def run(program: "array[int]", inputs: Iterable[Any] = ()) -> None:
    given = array("q", encode(inputs))
    if error := _library().hw_run(*program.buffer_info(), *given.buffer_info()):
        raise KernelError(error.decode())


def call(name: str, *arguments: object) -> None:
    if handler := _handler.get():
        handler(name, arguments)
    else:
        run(array("q", encode_call(name, *arguments)))


def is_diverted() -> bool:
    return _handler.get() is not None


@contextmanager
def diverted(handler: Handler) -> Iterator[None]:
    """Sends this thread's calls to `handler` in place of the kernels."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
