"""The worker's side: runs the tower for a while, and keeps its output for the step that needs it.

If an item has no output by then, because its encoding raised or was cancelled, that step encodes it
as vLLM would, and contains any error.
"""

import time
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.v1.worker.cpu.encoder_runner import EncoderRunner

from hw_plugin import logger
from hw_plugin.config.subclassing import extend
from hw_plugin.features.slicing.pausable import Pausable, checkpoint
from hw_plugin.hooks.worker import Proceed, Runner, WorkerHooks
from hw_plugin.native import library
from hw_plugin.parallel.consensus import on_any_rank, raise_unless_on_every_rank


def _pause_unless_tracing(*_: object) -> None:
    """May pause, except during tracing: the ranks' all-reduce must stay out of graphs."""
    if not library.is_diverted():
        checkpoint()


class SlicedEncoder(EncoderRunner):
    _current: tuple[str, Pausable[list[Tensor]]] | None = None
    _current_seconds = 0.0
    _finished: dict[str, tuple[Tensor, float]]  # By identifier, with the seconds that each took.
    model_runner: Runner

    def pause_before_products(self, tower: Iterable[nn.Module]) -> None:
        """Allows a pause before each linear layer. Those are frequent, and alike on all ranks."""
        self._finished = {}
        for module in tower:
            if isinstance(module, LinearBase | nn.Linear):
                module.register_forward_pre_hook(_pause_unless_tracing)

    def keep_only(self, identifiers: Collection[str] = ()) -> None:
        self._finished = {name: x for name, x in self._finished.items() if name in identifiers}
        if self._current and self._current[0] not in identifiers:
            self._current[1].cancel()
            self._current = None

    def begin(self, identifier: str, modality: str, item: MultiModalKwargsItem) -> None:
        self.keep_only(self._finished)
        self._current_seconds = 0.0
        self._current = identifier, Pausable(lambda: self.execute_mm_encoder([(modality, item)]))

    def encode_for(self, seconds: float) -> bool:
        """Encodes the current item for about `seconds`, and returns whether it has ended."""
        if not self._current:
            return True
        (identifier, job), start = self._current, time.monotonic()
        try:
            ended = job.run_until(
                lambda: bool(on_any_rank({0: time.monotonic() > start + seconds}))
            )
            self._current_seconds += time.monotonic() - start
            if not ended:
                return False
            self._finished[identifier] = job.result[0], self._current_seconds
        except Exception as error:
            raise_unless_on_every_rank(error)
            logger.warning("Encoding an item in slices raised %r. It is tried again whole.", error)
        self._current = None
        return True

    def prepare_mm_inputs(self, scheduled_encoder_inputs: dict[str, list[int]]) -> Any:
        """Moves finished outputs into vLLM's cache, so that it does not encode them again."""
        cache = self.encoder_cache
        for request, indices in scheduled_encoder_inputs.items():
            for name in (cache.mm_features[request][index].identifier for index in indices):
                if name in self._finished:
                    cache.encoder_outputs[name], seconds = self._finished.pop(name)
                    self.model_runner.report.encoder_seconds += seconds
        return super().prepare_mm_inputs(scheduled_encoder_inputs)


class SlicedEncoding(WorkerHooks):
    def prepare(self) -> None:
        runner = self.runner
        self.encoder = extend(runner.model_state.encoder_runner, SlicedEncoder)
        self.encoder.model_runner = runner
        self.encoder.pause_before_products(runner.towers())

    @staticmethod
    def applies(runner: Runner) -> object:
        return runner.supports_mm_inputs and runner.is_first_pp_rank and not runner.is_pooling_model

    def encode_slice(
        self, wanted: list[str], new: tuple[str, str, MultiModalKwargsItem] | None, seconds: float
    ) -> bool:
        """Drops items not `wanted`, begins any `new` one, and encodes for about `seconds`.

        Returns whether the current item has ended.
        """
        self.encoder.keep_only(wanted)
        if new:
            self.encoder.begin(*new)
        return seconds > 0 and self.encoder.encode_for(seconds)

    def around_reset_encoder_cache(self, proceed: Proceed) -> None:
        self.encoder.keep_only()
        proceed()

    def weights_changed(self, from_checkpoint: bool) -> None:
        self.encoder.keep_only()

    def sleep(self) -> None:
        self.encoder.keep_only()

    def close(self) -> None:
        self.encoder.keep_only()
