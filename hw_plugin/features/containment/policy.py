"""The scheduler's side: ends the requests that a worker's answer reports as failed."""

from hw_plugin.hooks.errors import OutputWithErrors, StepError
from hw_plugin.hooks.policy import Policy, Step


def _reported(step: Step, lost_adapters: bool) -> dict[str, StepError]:
    errors = step.result.step_errors if isinstance(step.result, OutputWithErrors) else {}
    return {name: each for name, each in errors.items() if each.is_lost_adapter == lost_adapters}


class FailedRequests(Policy):
    hijacks = ("failed_requests",)

    def before_update(self, step: Step) -> None:
        step.errors |= _reported(step, lost_adapters=False)


class LostAdapters(Policy):
    hijacks = ("lost_adapters",)

    def before_update(self, step: Step) -> None:
        step.errors |= _reported(step, lost_adapters=True)
