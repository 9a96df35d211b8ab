"""Each utility's arguments, and how a call and its errors cross to the engine and back."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

# Any real limit is lower, and is the engine's to check. This one keeps a number sendable.
_MOST = 2**31 - 1


def _count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, not a {type(value).__name__}.")
    if not 1 <= int(value) <= _MOST:
        raise ValueError(f"{name} must be from 1 to {_MOST}.")
    return int(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not a {type(value).__name__}.")
    return value


def at_most(name: str, value: int, limit: int, option: str) -> None:
    if value > limit:
        raise ValueError(f"{name} is {value}, and this engine's {option} is {limit}.")


def get_latency() -> None:
    """The time and the tokens of each step since init_metric."""


def get_memory_usage() -> None:
    """Memory and KV blocks, now."""


def get_hfu_info(batch: int, input_len: int, output_len: int) -> None:
    """What a workload costs, and how near to the machine's limits the recorded steps ran it."""


def recapture_model(prefill_graph: bool = False, batch_size: int = 1, input_len: int = 1) -> None:
    """Drops the captured graphs and captures again."""


def init_metric(use_unchunk_sched: bool = False, min_prefill_batch: int = 1) -> None:
    """Clears the latency history, and switches scheduling."""


def response_remote_alloc_once() -> None:
    """Gives the KV connector one turn between steps."""


def start_scheduler_profile() -> None:
    """Starts recording one row for each step."""


def stop_scheduler_profile() -> None:
    """Stops recording, and writes a CSV file and a chart."""


# A declaration is a function with no body: its name, parameters and docstring are the utility's.
Declaration = Callable[..., None]
ENGINE: Sequence[Declaration] = (
    get_latency,
    get_memory_usage,
    get_hfu_info,
    recapture_model,
    init_metric,
    response_remote_alloc_once,
)
PROFILE: Sequence[Declaration] = (start_scheduler_profile, stop_scheduler_profile)


def checked(call: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """All of the arguments, by position."""
    signature = inspect.signature(call)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"{call.__name__}({', '.join(signature.parameters)}): {error}.") from None
    bound.apply_defaults()
    checks = {"int": _count, "bool": _flag}
    return [checks[p.annotation](n, bound.arguments[n]) for n, p in signature.parameters.items()]


def method_for(call: Declaration, body: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `body`, which takes self and anything, the name, docstring and parameters of `call`."""
    method: Any = functools.wraps(call, updated=())(body)
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    method.__signature__ = inspect.Signature([this, *inspect.signature(call).parameters.values()])
    return method


# vLLM turns an engine's exception into a bare Exception. These keep their type.
_ERRORS = {kind.__name__: kind for kind in (ValueError, OSError)}


def answer(core: EngineCore, name: str, arguments: Sequence[Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(core, name)(*arguments)}
    except (ValueError, OSError) as error:
        kind = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
        return {"error": kind, "message": str(error)}


def opened(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        raise _ERRORS[reply["error"]](reply["message"])
    return reply["result"]
