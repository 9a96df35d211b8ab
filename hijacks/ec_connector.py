from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput

hijack = Hijack(
    "ec_connector",
    summary="Contains the failures of any encoder-cache connector: a lost entry is encoded again, "
    "or fails its own request.",
    reason="vLLM's engine dies if an entry that the scheduler counted as a hit does not load, or "
    "if a save raises.",
    retire_when="vLLM's runner recovers from a failed load or save of an encoder output.",
)


# The worker's side is the runner's ECConnectorMixin, which is active only while this hijack is.
hijack.relies_on(
    f"{_clients.SCHEDULER}._preempt_request",
    "vllm.v1.worker.cpu.ec_connector:ActiveECConnector.maybe_get_output",
)


@hijack.around(_clients.UPDATE, signature=_clients.UPDATE_SIGNATURE)
def update_from_output(
    proceed: Proceed, scheduler: Scheduler, *, model_runner_output: ModelRunnerOutput
) -> object:
    if scheduler.ec_connector is None:
        return proceed()
    from hw_plugin.connectors.encoder import failures
    from hw_plugin.serving import failed_requests
    from hw_plugin.serving.step_errors import StepError

    messages = failures.take(model_runner_output)
    errors = {request: StepError(message) for request, message in messages.items()}
    return failed_requests.end(scheduler, errors, proceed)
