"""Each utility's arguments, and how a call and its errors cross to the engine and back."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, get_type_hints

import numpy as np
from pydantic import BeforeValidator, Field, StrictBool, TypeAdapter, ValidationError

from hw_plugin.config.vllm_types import EngineCore


def _from_numpy(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


# Any real limit is lower, and is the engine's to check. This one keeps a number sendable.
Count = Annotated[int, Field(strict=True, ge=1, lt=2**31), BeforeValidator(_from_numpy)]


def at_most(name: str, value: int, limit: int, option: str) -> None:
    if value > limit:
        raise ValueError(f"{name} is {value}, and this engine's {option} is {limit}.")


def get_latency() -> None:
    """The time and the tokens of each step since init_metric."""


def get_memory_usage() -> None:
    """Memory and KV blocks, now."""


def get_hfu_info(batch: Count, input_len: Count, output_len: Count) -> None:
    """What a workload costs, and how near to the machine's limits the recorded steps ran it."""


def recapture_model(
    prefill_graph: StrictBool = False, batch_size: Count = 1, input_len: Count = 1
) -> None:
    """Drops the captured graphs and captures again."""


def init_metric(use_unchunk_sched: StrictBool = False, min_prefill_batch: Count = 1) -> None:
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
    """Validates the arguments, and returns them all by position, with defaults filled in."""
    signature = inspect.signature(call)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"{call.__name__}({', '.join(signature.parameters)}): {error}.") from None
    bound.apply_defaults()
    types, values = get_type_hints(call, include_extras=True), []
    for name, value in bound.arguments.items():
        try:
            values.append(TypeAdapter(types[name]).validate_python(value))
        except ValidationError as error:
            raise ValueError(
                error.errors()[0]["msg"].replace("Input should", f"{name} must")
            ) from None
    return values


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
