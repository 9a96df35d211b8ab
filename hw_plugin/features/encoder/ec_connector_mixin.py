"""The model runner's side of an encoder-cache (EC) connector, with every failure contained.

In each step vLLM loads the encoder outputs that the scheduler took for hits, encodes the rest, and
saves those. It ends the engine if a hit does not load. This mixin encodes such an item again, and
if that fails too, it fails only the requests that use the item.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
import wrapt
from torch import Tensor
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase
from vllm.logger import init_logger
from vllm.multimodal.utils import get_mm_features_in_window
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.ec_connector import ActiveECConnector

from hw_plugin.config.features import hijack_works
from hw_plugin.config.model import dtype_of
from hw_plugin.config.subclassing import extend
from hw_plugin.features.encoder.failures import Failures
from hw_plugin.hooks.worker import Runner, WorkerHooks
from hw_plugin.parallel.consensus import on_any_rank

logger = init_logger("vllm.hw_plugin")

# A request, the index of one of its items, and that item.
Use = tuple[str, int, Any]


def _uses(runner: Runner, step: SchedulerOutput) -> dict[str, list[Use]]:
    """Returns the media items whose embeddings this step's tokens need, by identifier."""
    assert runner.encoder_cache is not None
    uses: dict[str, list[Use]] = {}
    for request, count in step.num_scheduled_tokens.items():
        if not (items := runner.encoder_cache.mm_features[request]):
            continue
        states = runner.req_states
        start = int(states.num_computed_tokens_np[states.req_id_to_index[request]])
        for index in range(*get_mm_features_in_window(items, start=start, end=start + count)):
            place = items[index].mm_position
            first, last = place.get_embeds_indices_in_range(
                max(start - place.offset, 0), min(start + count - place.offset, place.length)
            )
            if first < last:
                uses.setdefault(items[index].identifier, []).append((request, index, items[index]))
    return uses


class _Guarded(wrapt.ObjectProxy):
    """The connector as vLLM's step sees it: its loads and saves do not raise."""

    def __init__(self, connector: ECConnectorBase, runner: ECConnectorMixin) -> None:
        super().__init__(connector)
        self._self_runner = runner

    def start_load_caches(self, *args: Any, **kwargs: Any) -> None:
        try:
            self.__wrapped__.start_load_caches(*args, **kwargs)
        except Exception as error:
            logger.warning("Loading encoder outputs failed, so they are encoded here: %r", error)
        self._self_runner.drop_unusable_items()

    def start_save_caches(self, **kwargs: Any) -> None:
        try:
            self.__wrapped__.start_save_caches(**kwargs)
        except Exception as error:
            self._self_runner.report_not_saved(self._self_runner._item_uses, error)

    def save_caches(self, encoder_cache: dict[str, Tensor], mm_hash: str) -> None:
        try:
            self.__wrapped__.save_caches(encoder_cache=encoder_cache, mm_hash=mm_hash)
        except Exception as error:
            self._self_runner.report_not_saved([mm_hash], error)


class _ThroughRunner(ActiveECConnector):
    """The runner's `ec_connector`, which routes vLLM's step through the mixin's `encoder_step`."""

    runner: ECConnectorMixin

    def maybe_get_output(self, scheduler_output: SchedulerOutput) -> AbstractContextManager[Any]:  # type: ignore[override]
        return self.runner.encoder_step(
            scheduler_output, super().maybe_get_output(scheduler_output)
        )


class ECConnectorMixin(Runner):
    encoder_failures: dict[str, str]

    def contain_ec_connector(self) -> None:
        """Wraps the EC connector, if there is one, so that its failures do not end the engine."""
        if not (isinstance(self.ec_connector, ActiveECConnector) and hijack_works("ec_connector")):
            return
        active = extend(self.ec_connector, _ThroughRunner)
        active.runner = self
        active.ec_connector = cast("ECConnectorBase", _Guarded(active.ec_connector, self))
        self._connector = active.ec_connector
        self._encoder_outputs = active.encoder_cache
        self._only_publishes = self.vllm_config.is_mm_encoder_only and active.save_new_caches
        self._cached_before_step: set[str] = set()
        self._item_uses: dict[str, list[Use]] = {}

    @contextmanager
    def encoder_step(
        self, step: SchedulerOutput, original: AbstractContextManager[Any]
    ) -> Iterator[Any]:
        """Surrounds the encoding of a step's items. `original` is vLLM's context for that."""
        self.encoder_failures = {}
        if step.ec_connector_metadata is None:
            yield None
            return
        self._item_uses, self._cached_before_step = _uses(self, step), set(self._encoder_outputs)
        try:
            with original as output:
                lost = [name for name in self._items_to_encode() if not self._encode_item(name)]
                with self._zeros_in_place_of(lost):
                    yield output
        finally:
            self._item_uses = {}
            self._connector.clear_connector_metadata()  # vLLM's does not if a report raises.
        if self.encoder_failures:
            own_metadata = output.ec_connector_worker_meta
            output.ec_connector_worker_meta = Failures(self.encoder_failures, own_metadata)

    def drop_unusable_items(self) -> None:
        """Drops loaded outputs of the wrong shape or type, since a connector may not check."""
        width = self.model_config.get_inputs_embeds_size()
        for name in (
            self._item_uses.keys() & self._encoder_outputs.keys() - self._cached_before_step
        ):
            found, place = self._encoder_outputs[name], self._item_uses[name][0][2].mm_position
            # Some models append further features, such as deeper layers', to each embedding.
            fits = found.dim() == 2 and len(found) == place.get_num_embeds()
            if not (fits and found.shape[1] >= width and found.dtype == self.dtype):
                logger.warning("A loaded encoder output has the wrong shape or type.")
                del self._encoder_outputs[name]

    def report_not_saved(self, names: Iterable[str], error: Exception) -> None:
        logger.error("An encoder output could not be saved: %r", error)
        # An instance that has a language model can still answer without the store.
        for name in names if self._only_publishes else ():
            self._fail_item(name, f"could not be stored: {error}")

    def _fail_item(self, name: str, problem: str) -> None:
        for request, index, item in self._item_uses.get(name, ()):
            self.encoder_failures[request] = (
                f"The encoder output for {item.modality} {index} {problem}"
            )

    def _is_stored(self, name: str) -> bool:
        try:
            return self._connector.has_cache_item(name)
        except Exception:
            logger.warning_once(
                "This EC connector does not tell its worker what it holds, so an entry that it "
                "loses is not published again while the encoder remembers it."
            )
            return name in self._cached_before_step

    def _items_to_encode(self) -> list[str]:
        """Returns the items that must be encoded here, even if the scheduler counted a hit."""
        # Tensor-parallel ranks encode together, so what one lacks, all must encode.
        names = list(self._item_uses)
        if self._only_publishes:
            names = on_any_rank({name: not self._is_stored(name) for name in names})
            for name in self._cached_before_step.intersection(names):
                self._connector.save_caches(self._encoder_outputs, name)
        return on_any_rank({name: name not in self._encoder_outputs for name in names})

    def _encode_item(self, name: str) -> bool:
        self._encoder_outputs.pop(name, None)
        problem = "its media did not reach this instance"
        # One item at a time is as fast on a CPU, and a bad one then costs only its own requests.
        for request, index, _ in self._item_uses[name]:
            try:
                self.model_state.execute_mm_encoder({request: [index]})
            except Exception as error:
                logger.exception("Encoding failed.")
                problem = f"encoding it here failed: {str(error) or repr(error)}"
                break
        if name not in self._encoder_outputs:
            self._fail_item(name, f"is not in the encoder cache, and {problem}")
        return name in self._encoder_outputs

    @contextmanager
    def _zeros_in_place_of(self, names: list[str]) -> Iterator[None]:
        """Stands zeros in for lost items so that the batch runs. Their results are discarded."""
        for name in names:
            rows = max(item.mm_position.get_num_embeds() for *_, item in self._item_uses[name])
            width = self.model_config.get_inputs_embeds_size()
            self._encoder_outputs[name] = torch.zeros(
                rows, width, dtype=dtype_of(self.model_config)
            )
        try:
            yield
        finally:
            for name in names:
                del self._encoder_outputs[name]


class ECConnectorHooks(WorkerHooks):
    def prepare(self) -> None:
        extend(self.runner, ECConnectorMixin).contain_ec_connector()

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since a reload is refused with an encoder connector."""
