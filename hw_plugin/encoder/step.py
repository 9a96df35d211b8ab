"""An EC connector's life within a step: vLLM's own, with every failure contained."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import wrapt
from torch import Tensor
from vllm.logger import init_logger
from vllm.multimodal.utils import get_mm_features_in_window
from vllm.v1.worker.cpu.ec_connector import ActiveECConnector

from hw_plugin.encoder.failures import Failures
from hw_plugin.parallel.agreement import on_any_rank

logger = init_logger("vllm.hw_plugin")

# A request, the index of one of its items, and that item.
Use = tuple[str, int, Any]


def _uses(runner: Any, step: Any) -> dict[str, list[Use]]:
    """The items whose embeddings this step's tokens take, by identifier."""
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

    def __init__(self, connector: Any, owner: "ContainedECConnector") -> None:
        super().__init__(connector)
        self._self_owner = owner

    def start_load_caches(self, *args: Any, **kwargs: Any) -> None:
        try:
            self.__wrapped__.start_load_caches(*args, **kwargs)
        except Exception as error:
            logger.warning("Loading encoder outputs failed, so they are encoded here: %r", error)
        self._self_owner.drop_unusable()

    def start_save_caches(self, **kwargs: Any) -> None:
        try:
            self.__wrapped__.start_save_caches(**kwargs)
        except Exception as error:
            self._self_owner.not_saved(self._self_owner.uses, error)

    def save_caches(self, encoder_cache: dict[str, Tensor], mm_hash: str) -> None:
        try:
            self.__wrapped__.save_caches(encoder_cache=encoder_cache, mm_hash=mm_hash)
        except Exception as error:
            self._self_owner.not_saved([mm_hash], error)


class ContainedECConnector(ActiveECConnector):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner.vllm_config, runner.encoder_cache.encoder_outputs)
        self.ec_connector: Any = _Guarded(self.ec_connector, self)
        self._runner = runner
        self._only_publishes = runner.vllm_config.is_mm_encoder_only and self.save_new_caches
        self._earlier: set[str] = set()
        self.uses: dict[str, list[Use]] = {}
        self.failed: dict[str, str] = {}

    @contextmanager
    def maybe_get_output(self, scheduler_output: Any) -> Iterator[Any]:
        if scheduler_output.ec_connector_metadata is None:
            yield None
            return
        self.uses, self.failed = _uses(self._runner, scheduler_output), {}
        self._earlier = set(self.encoder_cache)
        try:
            with super().maybe_get_output(scheduler_output) as output:
                lost = [name for name in self._lacking() if not self._encode(name)]
                with self._stand_ins(lost):
                    yield output
        finally:
            self.uses = {}
            self.ec_connector.clear_connector_metadata()  # vLLM's does not if a report raises.
        if self.failed:
            output.ec_connector_worker_meta = Failures(self.failed, output.ec_connector_worker_meta)

    def drop_unusable(self) -> None:
        """Of what has just been loaded. A connector may check nothing."""
        width = self._runner.model_config.get_inputs_embeds_size()
        for name in self.uses.keys() & self.encoder_cache.keys() - self._earlier:
            found, place = self.encoder_cache[name], self.uses[name][0][2].mm_position
            # Some models append further features, such as deeper layers', to each embedding.
            fits = found.dim() == 2 and len(found) == place.get_num_embeds()
            if not (fits and found.shape[1] >= width and found.dtype == self._runner.dtype):
                logger.warning("A loaded encoder output has the wrong shape or type.")
                del self.encoder_cache[name]

    def not_saved(self, names: Any, error: Exception) -> None:
        logger.error("An encoder output could not be saved: %r", error)
        # Any other instance can still answer.
        for name in names if self._only_publishes else ():
            self._fail(name, f"could not be stored: {error}")

    def _fail(self, name: str, problem: str) -> None:
        for request, index, item in self.uses.get(name, ()):
            self.failed[request] = f"The encoder output for {item.modality} {index} {problem}"

    def _is_stored(self, name: str) -> bool:
        try:
            return self.ec_connector.has_cache_item(name)
        except Exception:
            logger.warning_once(
                "This EC connector does not tell its worker what it holds, so an entry that it "
                "loses is not published again while the encoder remembers it."
            )
            return name in self._earlier

    def _lacking(self) -> list[str]:
        """What must be encoded here, whatever the scheduler took for a hit."""
        # Tensor-parallel ranks encode together, so what one lacks, all must encode.
        names = list(self.uses)
        if self._only_publishes:
            names = on_any_rank({name: not self._is_stored(name) for name in names})
            for name in self._earlier.intersection(names):
                self.ec_connector.save_caches(self.encoder_cache, name)
        return on_any_rank({name: name not in self.encoder_cache for name in names})

    def _encode(self, name: str) -> bool:
        self.encoder_cache.pop(name, None)
        problem = "its media did not reach this instance"
        # One item at a time is as fast on a CPU, and a bad one then costs only its own requests.
        for request, index, _ in self.uses[name]:
            try:
                self._runner.model_state.execute_mm_encoder({request: [index]})
            except Exception as error:
                logger.exception("Encoding failed.")
                problem = f"encoding it here failed: {str(error) or repr(error)}"
                break
        if name not in self.encoder_cache:
            self._fail(name, f"is not in the encoder cache, and {problem}")
        return name in self.encoder_cache

    @contextmanager
    def _stand_ins(self, names: list[str]) -> Iterator[None]:
        """Zeros let the rest of the batch run. The scheduler throws away what comes of them."""
        for name in names:
            rows = max(item.mm_position.get_num_embeds() for *_, item in self.uses[name])
            width = self._runner.model_config.get_inputs_embeds_size()
            self.encoder_cache[name] = torch.zeros(rows, width, dtype=self._runner.dtype)
        try:
            yield
        finally:
            for name in names:
                del self.encoder_cache[name]
