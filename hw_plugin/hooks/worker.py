"""A feature's part in the worker. catalog.py has their order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

if TYPE_CHECKING:
    from torch import Tensor, nn
    from vllm.config import ModelConfig
    from vllm.v1.worker.cpu.input_batch import InputBatch

    from hw_plugin.graph.runner import GraphRunner
    from hw_plugin.hooks.errors import StepErrors


@dataclass(slots=True)
class StepReport:
    """What the worker did in one step. Each feature adds what only it knows."""

    forward_seconds: float = 0.0
    encoder_seconds: float = 0.0
    passes: int = 1


# The runner's methods that hooks may wrap. All but `forward` and `networks` are vLLM's own.
STAGES = (
    *("networks", "get_kv_cache_layer_configs", "reset_encoder_cache", "dummy_run"),
    *("execute_model", "update_pp_decode_requests", "add_requests", "prepare_inputs"),
    *("set_active_loras", "forward", "sample_tokens", "sample", "pool"),
)
Proceed = Callable[..., Any]
Networks = list[tuple["nn.Module", "ModelConfig"]]


def step_of(counts: dict[str, int]) -> SchedulerOutput:
    """Returns a step that gives each of the runner's requests so many tokens."""
    step = SchedulerOutput.make_empty()
    step.num_scheduled_tokens, step.total_num_scheduled_tokens = counts, sum(counts.values())
    return step


class WorkerHooks(ABC):
    """A feature's answers to the runner's events, and its wrappers of the runner's stages.

    A method called `around_NAME` wraps the stage of that name. It is given a function that runs the
    stage, and then the stage's own arguments.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def __init_subclass__(cls) -> None:
        for name in vars(cls):
            if name.startswith("around_") and name.removeprefix("around_") not in STAGES:
                raise TypeError(f"{cls.__name__}.{name} names no stage of the runner")

    @staticmethod
    def applies(runner: Runner) -> object:
        return True

    def load(self) -> None:
        """Called once vLLM has loaded the model, so that a feature can load weights of its own."""

    def prepare(self) -> None:
        """Called once all weights have loaded, and the features before this one are prepared."""

    @abstractmethod
    def weights_changed(self, from_checkpoint: bool) -> None:
        """Must drop or rebuild all that came from the old weights. Abstract, so none forgets."""

    def cache_ready(self) -> None:
        """Called once the KV cache and the connectors exist."""

    def warm_up(self) -> None:
        """Called before the model first runs. A feature may run it, and refuse to start."""

    def capture(self, prefill_tokens: int) -> None:
        """Called when graphs are to be dropped and recorded again."""

    def ready(self) -> None:
        """Called once, after the first graphs are recorded and before any request."""

    def summary(self) -> dict[str, str]:
        """Returns the lines that the feature adds to the summary in the log, by their labels."""
        return {}

    def before_step(self, step: SchedulerOutput) -> None:
        """Called before each real step, and not before a dummy run."""

    def inputs_ready(self, batch: InputBatch, tables: Sequence[Tensor], slots: Tensor) -> None:
        """Called once a step's inputs are prepared, just before the forward pass."""

    def after_forward(self) -> None:
        """Called after each forward pass, when the runner knows which requests failed in it."""

    def after_step(self) -> None:
        """Called just before this worker replies. An earlier pipeline stage may never call it."""

    def sleep(self) -> None:
        """Called before the weights are unloaded. The feature must stop reading them."""

    def wake(self) -> None:
        """Called on waking, in the reverse order of `sleep`, so the weights are back by then."""

    def close(self) -> None:
        """Called when the engine shuts down."""


Kind = TypeVar("Kind", bound=WorkerHooks)


class Runner(StandaloneCPUModelRunner):
    """What features may use of our model runner, and the events that it sends them."""

    hooks: Sequence[WorkerHooks] = ()
    # By stage, its wrappers, with the innermost first.
    wrappers: Mapping[str, Sequence[Proceed]] = MappingProxyType({})
    errors: StepErrors
    # Each request whose media could not be encoded in this step, with its message.
    encoder_failures: Mapping[str, str] = MappingProxyType({})
    report = StepReport()
    graphs: GraphRunner | None = None
    # Whether this step has run its requests alone, which overwrites the batch's input buffers.
    has_retried = False
    steps_run = 0
    takes_token_types = False
    reads_hidden_states = False  # Whether a feature needs the last hidden state of every token.
    _is_asleep = False

    def find(self, kind: type[Kind]) -> Kind | None:
        """Returns the runner's hooks of this class, or None if they are not in use."""
        return next((each for each in self.hooks if isinstance(each, kind)), None)

    def wrapped(self, stage: str, run: Proceed) -> Proceed:
        """Returns `run`, inside every feature's wrapper of this stage."""
        for wrapper in self.wrappers.get(stage, ()):
            run = partial(wrapper, run)
        return run

    def networks(self) -> Networks:
        """Returns the model and any draft model, each with its configuration."""
        return self.wrapped("networks", lambda: [(self.model, self.model_config)])()

    def begin_step(self, step: SchedulerOutput) -> None:
        self.report = StepReport()
        for hooks in self.hooks:
            hooks.before_step(step)

    def end_step(self) -> None:
        for hooks in self.hooks:
            hooks.after_step()

    def capture_model(self, prefill_tokens: int = 0) -> None:
        """Drops the graphs, and records them again."""
        for hooks in self.hooks:
            hooks.capture(prefill_tokens)

    def towers(self) -> set[nn.Module]:
        """Returns every module in the model's vision and audio encoders."""
        names: Any = self.model._tower_model_names if self.supports_mm_inputs else ()
        roots = (module for name, module in self.model.named_modules() if name in names)
        return {module for root in roots for module in root.modules()}

    def sleep(self) -> None:
        with ExitStack() as on_failure:
            for hooks in () if self._is_asleep else self.hooks:
                hooks.sleep()
                on_failure.callback(hooks.wake)
            on_failure.pop_all()
        self._is_asleep = True

    def wake(self) -> None:
        for hooks in reversed(self.hooks) if self._is_asleep else ():
            hooks.wake()
        self._is_asleep = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Wakes a sleeping runner for this block, so that it can read or change the weights."""
        was_asleep = self._is_asleep
        self.wake()
        try:
            yield
        finally:
            if was_asleep:
                self.sleep()
