from typing import Any

from hijacks import _clients
from hijacks.registry import Hijack

hijack = Hijack(
    "ec_connector",
    summary="Contains the failures of any encoder-cache connector: a lost entry is encoded again, "
    "or fails its own request.",
    reason="vLLM's engine dies if an entry that the scheduler counted as a hit does not load, or "
    "if a save raises.",
    retire_when="vLLM's runner recovers from a failed load or save of an encoder output.",
)


@hijack.wraps(f"{_clients.RUNNER}.__init__", signature="(self, vllm_config, device)")
def init_runner(wrapped: Any, runner: Any, args: Any, kwargs: Any) -> None:
    from hw_plugin.encoder.step import ActiveECConnector, ContainedECConnector

    wrapped(*args, **kwargs)
    if isinstance(runner.ec_connector, ActiveECConnector):
        runner.ec_connector = ContainedECConnector(runner)


@hijack.wraps(_clients.UPDATE, signature=_clients.UPDATE_SIGNATURE)
def update_from_output(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    if scheduler.ec_connector is None:
        return wrapped(*args, **kwargs)
    from hw_plugin.encoder import failures

    output = _clients.runner_output(*args, **kwargs)
    return failures.update(scheduler, output, lambda: wrapped(*args, **kwargs))
