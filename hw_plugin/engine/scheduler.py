"""The owner of the engine's step: vLLM's scheduler, with each feature's policy around it."""

from collections.abc import Collection
from pkgutil import resolve_name
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from hw_plugin.catalog import FEATURES
from hw_plugin.config import slow_paths
from hw_plugin.engine import failures
from hw_plugin.hooks.policy import Limits, Policy, Step

POLICIES: tuple[type[Policy], ...] = tuple(
    resolve_name(path) for feature in FEATURES for path in feature.policies
)


class PolicyScheduler(Scheduler):
    policy_classes = POLICIES

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        kinds = (kind for kind in self.policy_classes if kind.applies(self.vllm_config))
        self.policies = [kind(self) for kind in kinds]
        self._steps_in_flight: dict[int, Step] = {}

    def _set_limits(self, limits: Limits) -> None:
        self.max_num_scheduled_tokens, self.max_num_active_reqs = limits.tokens, limits.requests
        self.scheduler_config.long_prefill_token_threshold = limits.tokens_per_prompt
        self.scheduler_config.enable_chunked_prefill = limits.chunks_prompts

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        usual, step = Limits.of(self), Step(Limits.of(self))
        for policy in self.policies:
            policy.before_schedule(step)
        self._set_limits(step.limits)
        try:
            step.output = super().schedule(*args, **kwargs)
        finally:
            self._set_limits(usual)
        for policy in self.policies:
            policy.after_schedule(step)
        self._steps_in_flight[id(step.output)] = step
        return step.output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if not (step := self._steps_in_flight.pop(id(scheduler_output), None)):
            # vLLM makes an empty step up when it recovers from a fault.
            return super().update_from_output(scheduler_output, model_runner_output)
        step.result = model_runner_output
        for policy in self.policies:
            policy.before_update(step)
        failed = failures.end(self, step.errors) if step.errors else ()
        replies = super().update_from_output(scheduler_output, model_runner_output)
        for request in failed:
            failures.reply(replies, request, step.errors[request.request_id])
        for policy in self.policies:
            policy.after_update(step)
        return replies


def with_policies(chosen: type, hijacks: Collection[str]) -> type:
    """Returns a subclass of the scheduler `chosen` that runs the policies of these hijacks."""
    if not issubclass(chosen, Scheduler):
        slow_paths.note("--scheduler-cls does not derive from vLLM's, so it has no policies.")
        return chosen
    kinds = tuple(kind for kind in POLICIES if any(name in hijacks for name in kind.hijacks))
    bases = (PolicyScheduler,) if chosen is Scheduler else (PolicyScheduler, chosen)
    return type(chosen.__name__, bases, {"policy_classes": kinds})
