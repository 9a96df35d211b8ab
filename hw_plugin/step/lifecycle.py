"""A feature's part in the worker. worker/model_runner.py has their order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

if TYPE_CHECKING:
    from torch import Tensor, nn
    from vllm.config import ModelConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.cpu.input_batch import InputBatch

    from hw_plugin.graph.runner import GraphRunner
    from hw_plugin.layers.tower_blocks import TowerBlocks
    from hw_plugin.step.errors import StepErrors


@dataclass(slots=True)
class StepReport:
    """What the worker did in one step. Each feature adds what only it knows."""

    forward_seconds: float = 0.0
    encoder_seconds: float = 0.0
    passes: int = 1


class WorkerFeature(ABC):
    def __init__(self, runner: Runner) -> None:
        """Called once the model has loaded, and the features before this one have been made."""
        self.runner = runner

    @staticmethod
    def applies(runner: Runner) -> object:
        return True

    @abstractmethod
    def weights_changed(self, from_checkpoint: bool) -> None:
        """Must drop or rebuild all that came from the old weights. Abstract, so none forgets."""

    def cache_ready(self) -> None:
        """Called once the KV cache and the connectors exist."""

    def before_step(self, step: SchedulerOutput) -> None:
        """Called before each real step, and not before a dummy run."""

    def inputs_ready(self, batch: InputBatch, tables: Sequence[Tensor], slots: Tensor) -> None:
        """Called once a step's inputs are prepared, just before the forward pass."""

    def after_step(self) -> None:
        """Called just before this worker replies. An earlier pipeline stage may never call it."""

    def after_direct_step(self) -> None:
        """Called, in place of the step's events, after an encoder runs an unscheduled batch."""

    def sleep(self) -> None:
        """Called before the weights are unloaded. The feature must stop reading them."""

    def wake(self) -> None:
        """Called on waking, in the reverse order of `sleep`, so the weights are back by then."""

    def close(self) -> None:
        """Called when the engine shuts down."""


Kind = TypeVar("Kind", bound=WorkerFeature)


class Runner(StandaloneCPUModelRunner):
    """What features may use of our model runner, and the events that it sends them."""

    features: Sequence[WorkerFeature] = ()
    errors: StepErrors
    report = StepReport()
    graphs: GraphRunner | None = None
    tower_blocks: TowerBlocks | None = None
    # Whether this step has run its requests alone, which overwrites the batch's input buffers.
    has_retried = False
    steps_run = 0
    takes_token_types = False
    _is_asleep = False

    def feature(self, kind: type[Kind]) -> Kind | None:
        """Returns the runner's feature of this class, or None if it is not in use."""
        return next((each for each in self.features if isinstance(each, kind)), None)

    def networks(self) -> list[tuple[nn.Module, ModelConfig]]:
        """Returns the model and any draft model, each with its configuration."""
        return [(self.model, self.model_config)]

    def capture_model(self, prefill_tokens: int = 0) -> None:
        """Drops the graphs, and records them again."""
        raise NotImplementedError

    def towers(self) -> set[nn.Module]:
        """Returns every module in the model's vision and audio encoders."""
        names: Any = self.model._tower_model_names if self.supports_mm_inputs else ()
        roots = (module for name, module in self.model.named_modules() if name in names)
        return {module for root in roots for module in root.modules()}

    def sleep(self) -> None:
        for feature in () if self._is_asleep else self.features:
            feature.sleep()
        self._is_asleep = True

    def wake(self) -> None:
        for feature in reversed(self.features) if self._is_asleep else ():
            feature.wake()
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
