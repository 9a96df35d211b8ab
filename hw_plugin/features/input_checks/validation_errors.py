"""Makes the error for a field with several possible types speak of the type that was sent."""

from collections.abc import Sequence
from typing import Any

Error = dict[str, Any]
_LIMITS = {"stop": "VLLM_MAX_STOP_STRINGS", "stop_token_ids": "VLLM_MAX_STOP_TOKEN_IDS"}


def _is_of_type(error: Error) -> bool:
    return str(error.get("type")).endswith("_type")


def _names_a_type(error: Error) -> bool:
    last = str(error["loc"][-1]) if error.get("loc") else ""
    return last in ("str", "int", "float", "bool") or "[" in last


def _with_remedy(error: Error) -> Error:
    field = next(iter(error.get("loc", ())[1:2]), None)
    if error.get("type") == "too_long" and field in _LIMITS:
        return error | {"msg": f"{error['msg']}. The server's {_LIMITS[field]} sets this limit"}
    return error


def relevant(errors: Sequence[Error]) -> list[Error]:
    """Returns the errors, without those about a union's types that the client did not send.

    pydantic gives an error for each type of a union, at a place that ends in the type's name.
    """
    past_types = {
        tuple(error["loc"][:depth])
        for error in errors
        if not _is_of_type(error)
        for depth in range(len(error.get("loc", ())))
    }
    return [
        _with_remedy(error)
        for error in errors
        if not (_is_of_type(error) and _names_a_type(error))
        or tuple(error["loc"][:-1]) not in past_types
    ]
