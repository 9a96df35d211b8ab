"""A policy: a feature's part in the scheduler. catalog.py has their order."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, TypeVar

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import Executor
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

    from hw_plugin.hooks.errors import StepError


def stop_tokens(request: Request) -> set[int]:
    """Returns the tokens that end a request's answer."""
    params = request.sampling_params
    assert params
    tokens = params.eos_token_id, *(params.stop_token_ids or ())
    return {token for token in tokens if token is not None}


def tag_salt(request: EngineCoreRequest, tag: str) -> None:
    """Keeps a request's cached blocks apart from those of requests with another tag."""
    request.cache_salt, request.block_hashes = f"{tag} {request.cache_salt or ''}", None


def has_own_salt(request: Request) -> bool:
    """Returns whether the client gave a `cache_salt`, whatever `tag_salt` has added."""
    return bool(request.cache_salt and not request.cache_salt.endswith(" "))


@dataclass(slots=True)
class Limits:
    """What vLLM's scheduler may put in one step."""

    tokens: int
    tokens_per_prompt: int  # 0 is no limit.
    requests: int
    chunks_prompts: bool

    @classmethod
    def of(cls, scheduler: Scheduler) -> Limits:
        config = scheduler.scheduler_config
        return cls(
            scheduler.max_num_scheduled_tokens,
            config.long_prefill_token_threshold,
            scheduler.max_num_active_reqs,
            config.enable_chunked_prefill,
        )


@dataclass(slots=True, eq=False)
class Step:
    """One step, from scheduling to its results. Policies affect each other only through this."""

    limits: Limits
    start: float = field(default_factory=time.perf_counter)
    whole_prompts: bool = False  # No policy may cut a prompt short.
    one_pass: bool = False  # No policy may have the model run more than once.
    # The step is compared with a plain workload, so no drafts follow it by default.
    is_measured: bool = False
    # Blocks that the step will write to, which a policy has taken from the pool behind vLLM's back.
    borrowed_blocks: Sequence[int] = ()
    output: SchedulerOutput = field(init=False)  # From `after_schedule` on.
    result: ModelRunnerOutput = field(init=False)  # From `before_update` on.
    passes: int = 1
    # The lengths of the prompts that an encoder runs with no request in the scheduler.
    unscheduled: Sequence[int] = ()
    # The requests that are to end with an error, once every `before_update` has run.
    errors: dict[str, StepError] = field(default_factory=dict)


class Policy:
    """A feature's hooks into the scheduler's step.

    Under pipeline parallelism, later steps are scheduled before an earlier one is updated.
    """

    hijacks: ClassVar[tuple[str, ...]]  # It runs if any of these is switched on.

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    @staticmethod
    def applies(config: VllmConfig) -> object:
        return True

    def started(self, executor: Executor) -> None:
        """Called once the engine core and its workers are ready."""

    def request_added(self, request: EngineCoreRequest) -> None:
        """Called on the input thread, before the scheduler has the request. It may change it."""

    def weights_changed(self, executor: Executor) -> None:
        """Called after the workers have reloaded their weights."""

    def before_schedule(self, step: Step) -> None:
        """Called before vLLM schedules a step. It may change `step.limits`."""

    def after_schedule(self, step: Step) -> None:
        """Called after scheduling, when vLLM has already counted the step's tokens as computed."""

    def before_update(self, step: Step) -> None:
        """Called once the workers have answered, before vLLM sees their answer."""

    def after_update(self, step: Step) -> None:
        """Called after vLLM has taken the results. Requests that finished in this step are gone."""

    def between_steps(self, executor: Executor) -> None:
        """Called while the engine is awake, once the last step's tokens have gone to clients."""


def policies_of(core: EngineCore) -> Sequence[Policy]:
    """Returns the engine's policies. A scheduler that does not derive from vLLM's has none."""
    return getattr(core.scheduler, "policies", ())


Kind = TypeVar("Kind", bound=Policy)


def running_policy(core: EngineCore, kind: type[Kind]) -> Kind:
    """Returns the engine's running policy of this class, for a utility to use."""
    if not policies_of(core):
        raise ValueError("This needs a --scheduler-cls that derives from vLLM's Scheduler.")
    return next(policy for policy in policies_of(core) if isinstance(policy, kind))
