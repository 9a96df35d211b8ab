"""The requests that have failed in a worker, and how their errors reach the scheduler."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from vllm.distributed import get_pp_group
from vllm.v1.outputs import ModelRunnerOutput

from hw_plugin import logger

# The `extra_args` of a failed request's stand-in. Compare with `is`, which no client can satisfy.
STAND_IN: dict[str, Any] = {}

Result = TypeVar("Result")


class StepError(NamedTuple):
    message: str
    # Whether the client gets 400, because the request itself is at fault, or 500.
    bad_request: bool = False
    # Whether the KV that this step wrote for the request is wrong, so that nobody may reuse it.
    spoils_kv: bool = True
    is_lost_adapter: bool = False


@dataclass
class OutputWithErrors(ModelRunnerOutput):
    """A ModelRunnerOutput with the step's errors, for which vLLM's own class has no field."""

    step_errors: dict[str, StepError] = field(default_factory=dict)


class StepErrors:
    """Collects a step's errors, and relays them to the last pipeline stage, which alone replies.

    They use the process group's store, which costs a healthy step no message between the stages.
    """

    # Whether the scheduler ends a request that has failed here. If not, an exception must spread.
    are_contained = False

    def __init__(self) -> None:
        group = get_pp_group()
        self._is_last = group.is_last_rank
        self._store: Any = group.cpu_group.get_group_store() if group.world_size > 1 else None
        self._relayed = 0
        self.of_this_step: dict[str, StepError] = {}

    def add(self, request: str, error: StepError) -> None:
        """Records a request's error, unless it has one: the first is the cause of any other."""
        if request in self.of_this_step:
            return
        logger.error("Request %s failed: %s", request, error.message)
        self.of_this_step[request] = error
        if not self._is_last:
            number = self._store.add("hw_plugin/errors", 1)
            self._store.set(f"hw_plugin/errors/{number}", pickle.dumps({request: error}))

    def attempt(
        self, request: str, stage: str, function: Callable[[], Result], spoils_kv: bool = False
    ) -> Result | None:
        """Returns `function()`. If that raises, fails the request and returns None."""
        try:
            return function()
        except Exception as error:
            if not self.are_contained:
                raise
            logger.exception("%s raised for request %s.", stage, request)
            message = f"{stage} failed for this request: {type(error).__name__}: {error}"
            self.add(request, StepError(message, spoils_kv=spoils_kv))
            return None

    def attach(self, output: ModelRunnerOutput) -> ModelRunnerOutput:
        if not self._is_last:
            return output
        errors = dict(self.of_this_step)
        while self._store and self._relayed < self._store.add("hw_plugin/errors", 0):
            self._relayed += 1
            key = f"hw_plugin/errors/{self._relayed}"
            errors |= pickle.loads(self._store.get(key))
            self._store.delete_key(key)
        if not errors:
            return output
        given = {entry.name: getattr(output, entry.name) for entry in fields(ModelRunnerOutput)}
        return OutputWithErrors(**given, step_errors=errors)
