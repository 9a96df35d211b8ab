"""A utility as a method of the engine core, and of each of vLLM's three clients of it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from hw_plugin.config.vllm_types import AsyncMPClient, EngineCore, InprocClient, SyncMPClient
from hw_plugin.features.utilities import calls

Method = Callable[..., Any]


def _declared_as(call: calls.Declaration, body: Method) -> Method:
    """Gives `body`, which takes self and anything, the name, docstring and parameters of `call`."""
    method: Any = functools.wraps(call, updated=())(body)
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    method.__signature__ = inspect.Signature([this, *inspect.signature(call).parameters.values()])
    return method


def methods(call: calls.Declaration, body: Method, entry: str) -> dict[str, Method]:
    """Returns a utility's methods by vLLM class name. `entry` is the core's `calls.answer`."""
    name = call.__name__

    def on_core(self: EngineCore, /, *args: object, **kwargs: object) -> object:
        return body(self, *calls.checked(call, args, kwargs))

    def in_process(self: InprocClient, /, *args: object, **kwargs: object) -> object:
        return getattr(self.engine_core, name)(*args, **kwargs)

    def sync(self: SyncMPClient, /, *args: object, **kwargs: object) -> object:
        return calls.opened(self.call_utility(entry, name, calls.checked(call, args, kwargs)))

    async def on_every_engine(self: AsyncMPClient, /, *args: object, **kwargs: object) -> object:
        replies = await self.call_utility_all_async(entry, name, calls.checked(call, args, kwargs))
        return [calls.opened(reply) for reply in replies]

    bodies: dict[str, Method] = {
        "EngineCore": on_core,
        "InprocClient": in_process,
        "SyncMPClient": sync,
        "AsyncMPClient": on_every_engine,
    }
    return {owner: _declared_as(call, method) for owner, method in bodies.items()}
