"""The model runner's side of speculative decoding: it verifies drafts, and runs any network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin.config import slow_paths
from hw_plugin.config.units import size
from hw_plugin.features import speculation
from hw_plugin.features.speculation import head_drafters, own_head, verification
from hw_plugin.features.speculation.budget import Prices, Proposal
from hw_plugin.features.speculation.copy_drafter import CopyDrafter
from hw_plugin.features.speculation.drafter import Drafter
from hw_plugin.features.speculation.model_drafter import ModelDrafter
from hw_plugin.features.speculation.network import DraftNetwork
from hw_plugin.features.speculation.rollback import SPARES, Spares, StateRollback
from hw_plugin.features.speculation.weight_copy import WeightCopy
from hw_plugin.hooks.worker import Networks, Proceed, Runner, WorkerHooks
from hw_plugin.host import Host, claims
from hw_plugin.layers.memory import cache_bytes
from hw_plugin.parallel.consensus import first_of_any_rank, raise_unless_on_every_rank

# Of the memory that is free and that no KV cache has been promised.
_COPY_SHARE = 0.4


def _room_for_a_copy(runner: Runner) -> float:
    """Returns the bytes that this rank's copy may take."""
    config, ranks = runner.vllm_config, runner.parallel_config.local_world_size
    memory = Host().memory(claims.unused(""))
    room = _COPY_SHARE * memory.free / ranks
    if (share := config.cache_config.gpu_memory_utilization) is not None:
        held = psutil.Process().memory_info().rss + cache_bytes(runner.kv_caches)
        room = min(room, share * memory.total / ranks - held)
    return room


def _drafter_for(network: DraftNetwork) -> Callable[[Runner, DraftNetwork], Drafter]:
    if not network.is_head:
        return ModelDrafter
    if network.spec.method == "dflash":
        return head_drafters.BlockDrafter
    if speculation.is_assistant(network.spec):
        return head_drafters.AssistantDrafter
    return head_drafters.ModulesDrafter if network.modules[1:] else head_drafters.HeadDrafter


class Speculation(WorkerHooks):
    runner: Any
    drafter: Drafter | None = None
    draft_network: DraftNetwork | None = None
    _own: own_head.Settings | None = None
    least_copied_bytes = speculation.LEAST_COPIED_BYTES
    # Those of this step, replaced and never changed.
    _drafts: verification.Drafts = {}  # noqa: RUF012
    _spares: Spares = {}  # noqa: RUF012
    _auxiliary: Sequence[Tensor] = ()
    _has_tried_a_network = False  # If it has failed, the model may still return states for it.
    # The last step's batch and hidden states, unless a head could not read them.
    _last: tuple[Any, Sequence[Tensor]] | None = None

    @staticmethod
    def applies(runner: Runner) -> object:
        return not runner.is_pooling_model

    @contextmanager
    def _optional_head(self) -> Iterator[None]:
        """Lets the model run without its own drafter if that fails, unless the user chose it."""
        problem = None
        try:
            yield
        except Exception as error:
            if self.runner.vllm_config.speculative_config:
                raise
            problem = repr(error)
        if problem := first_of_any_rank(problem):
            self.drafter = self.draft_network = self._own = None
            slow_paths.note(f"The model's own drafter cannot run, and so does not draft: {problem}")

    def _load_own_head(self) -> None:
        config, found = self.runner.vllm_config, None
        with self._optional_head():
            found = None if speculation.why_off(config) else own_head.find(config)
        lack = first_of_any_rank(None if found else "Only some hosts have the model's drafter.")
        if found and lack:
            slow_paths.note(f"{lack} None uses it.")
        elif found:
            with self._optional_head():
                self._own, self._has_tried_a_network = found, True
                self.draft_network = DraftNetwork(
                    self.runner.model, own_head.config_for(config, found)
                )

    def load(self) -> None:
        model, config = self.runner.model, self.runner.vllm_config
        if spec := config.speculative_config:
            self._has_tried_a_network = spec.method != "ngram"
            self.draft_network = None if spec.method == "ngram" else DraftNetwork(model, config)
        else:
            self._load_own_head()
        self.runner.reads_hidden_states = bool(self.draft_network and self.draft_network.is_head)

    def prepare(self) -> None:
        self.runner.take_draft_token_ids = lambda: None  # vLLM asks, but policy.py hands them over.
        if self.draft_network:
            self.draft_network.prepare_graphs()

    def warm_up(self) -> None:
        if self.draft_network:
            with self._optional_head():
                self.draft_network.dummy_run(1)

    def capture(self, prefill_tokens: int) -> None:
        if self.draft_network and self.draft_network.graphs:
            self.draft_network.graphs.capture(self.draft_network.dummy_run)

    def around_networks(self, proceed: Proceed) -> Networks:
        if not (draft := self.draft_network):
            return proceed()
        if draft.is_head:  # It shares the model's weights, so they are packed as one.
            return [(nn.ModuleList([self.runner.model, draft.model]), self.runner.model_config)]
        return [*proceed(), (draft.model, draft.model_config)]

    def cache_ready(self) -> None:
        runner = self.runner
        if not (network := self.draft_network):
            return
        network.use_cache(runner.kv_cache_config, runner.block_tables)
        self.drafter = _drafter_for(network)(runner, network)

    def ready(self) -> None:
        """Starts on a 4-bit copy of the weights, if the model can use one and memory allows."""
        runner = self.runner
        if self.draft_network or not speculation.may_copy_weights(runner.vllm_config):
            return
        if first_of_any_rank(None if runner.graphs.all() else "It has no graphs."):
            return
        copy, ranks = WeightCopy(runner), runner.parallel_config.world_size
        if not copy.is_whole or copy.float_bytes * ranks < self.least_copied_bytes:
            return
        lack = f"Too little memory is free to draft with a copy of {size(copy.bytes)}."
        if problem := first_of_any_rank(lack if copy.bytes > _room_for_a_copy(runner) else None):
            slow_paths.note(f"{problem} Lower --kv-cache-memory-bytes, or allow more memory.")
            return
        self.drafter = CopyDrafter(runner, copy)
        copy.start()

    def summary(self) -> dict[str, str]:
        copied = self.drafter.copy.bytes if isinstance(self.drafter, CopyDrafter) else 0
        head = own_head.describe(self._own) if self._own else None
        return {"drafts": speculation.describe(self.runner.vllm_config, head, copied)}

    def sleep(self) -> None:
        if isinstance(self.drafter, CopyDrafter):
            self.drafter.copy.stop()
            self.drafter = None

    def wake(self) -> None:
        self.ready()

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Makes the copy again. A draft network is packed and recorded with the model."""
        self.sleep()
        self.wake()

    def close(self) -> None:
        self.sleep()
        self.drafter = self.draft_network = self._last = None

    def around_add_requests(self, proceed: Proceed, scheduler_output: SchedulerOutput) -> None:
        proceed(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs if self.drafter else ():
            assert self.drafter
            self.drafter.add_request(self.runner.req_states.req_id_to_index[request.req_id])

    def around_execute_model(
        self, proceed: Proceed, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        self._drafts = scheduler_output.scheduled_spec_decode_tokens
        self._spares = getattr(scheduler_output, SPARES, {}) if self._drafts else {}
        return proceed(scheduler_output, *args, **kwargs)

    def around_prepare_inputs(self, proceed: Proceed, *args: Any, **kwargs: Any) -> InputBatch:
        batch = proceed(*args, **kwargs)
        if self._drafts:
            verification.add_drafts(batch, self._drafts, self.runner.req_states)
        return batch

    def inputs_ready(self, batch: InputBatch, tables: Sequence[Tensor], slots: Tensor) -> None:
        if self._spares:
            self._rollback.offer(batch, self._spares)

    @cached_property
    def _rollback(self) -> StateRollback:
        return StateRollback(self.runner)

    def around_forward(self, proceed: Proceed) -> Any:
        """Returns the model's output, and stores the inner layers' states that a head reads."""
        result = proceed()
        if self._has_tried_a_network and isinstance(result, tuple):
            result, self._auxiliary = result
        return result

    def around_sample(
        self,
        proceed: Proceed,
        hidden_states: Tensor,
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> Any:
        output, *_ = result = proceed(hidden_states, input_batch, grammar_output)
        if self._drafts:
            owners = verification.accept(output, input_batch, self._drafts)
            failures = self.runner.sampler.failures
            self.runner.sampler.failures = {
                owners[row]: failures[row] for row in reversed(failures) if row in owners
            }
        if self._spares:
            self._roll_back(input_batch, output.num_sampled.tolist())
        if self.draft_network:
            # Some models return whole buffers, of which only the first rows are this step's.
            features = [x[: input_batch.num_tokens] for x in self._auxiliary or [hidden_states]]
            # A step that was run again request by request has no inner states for the whole batch.
            is_whole = not (self._auxiliary and self.runner.has_retried)
            self._last = (input_batch, features) if is_whole else None
        return result

    def _roll_back(self, batch: InputBatch, kept: Sequence[int]) -> None:
        rows = batch.req_ids, batch.idx_mapping_np.tolist(), batch.num_computed_tokens_np.tolist()
        for name, slot, first, count in zip(*rows, kept, strict=True):
            if count <= len(self._drafts.get(name, ())) and name in self._drafts:
                self._rollback.keep(slot, first, count, self._spares[name])

    def is_copying(self) -> bool:
        return isinstance(self.drafter, CopyDrafter) and not self.drafter.copy.has_ended.is_set()

    def drafting_network(self) -> tuple[bool, bool, bool]:
        """Returns whether a network drafts, must be told of every step, and drafts in one pass."""
        at_once = bool(self.drafter and self.drafter.drafts_at_once)
        return bool(self.drafter), bool(self.draft_network), at_once

    @torch.inference_mode()
    def draft(self, proposals: list[Proposal], prices: Prices) -> list[Proposal]:
        """Returns the proposals with the network's drafts. The scheduler calls it between steps."""
        last, self._last = self._last, None
        if self.drafter and (last or not self.draft_network):
            with speculation.drafts_may_fail(raise_unless_on_every_rank):
                self.drafter.propose(proposals, prices, *(last or (None, ())))
        return proposals
