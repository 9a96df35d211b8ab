"""The model runner's side of speculative decoding.

After each step the drafter proposes tokens, vLLM's scheduler takes them, and it schedules them with
their requests in the next step.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin import logger
from hw_plugin.config import slow_paths
from hw_plugin.features.speculation import verification
from hw_plugin.features.speculation.budget import Budget, Cost, Proposal
from hw_plugin.features.speculation.drafter import Drafter
from hw_plugin.features.speculation.network import DraftNetwork
from hw_plugin.features.speculation.network_drafters import HeadDrafter, ModelDrafter
from hw_plugin.features.speculation.ngram import NgramDrafter
from hw_plugin.features.speculation.rollback import StateRollback
from hw_plugin.hooks.worker import Networks, Proceed, WorkerHooks

_TIMED_ROWS = 1, 2, 3, 4, 6, 8, 16, 32, 64
# What a row costs beyond a dummy run, in attention and sampling, as a share of a one-row step.
_UNTIMED_SHARE = 0.02


def _measure(run: Callable[[int], object], max_rows: int) -> Cost:
    rows = [count for count in _TIMED_ROWS if count <= max_rows]
    seconds = np.full(len(rows), np.inf)
    for index in [*range(len(rows))] * 3:
        start = time.perf_counter()
        run(rows[index])
        seconds[index] = min(seconds[index], time.perf_counter() - start)
    seconds = np.maximum.accumulate(seconds) + seconds[0] * _UNTIMED_SHARE * (np.array(rows) - 1)
    return Cost(rows, get_tp_group().broadcast_object(seconds.tolist()))


class Speculation(WorkerHooks):
    runner: Any
    drafter: Drafter | None = None
    draft_network: DraftNetwork | None = None
    _drafts: verification.Drafts = {}  # noqa: RUF012  (those of this step, replaced and never changed)
    _auxiliary: Sequence[Tensor] = ()

    def load(self) -> None:
        spec = self.runner.vllm_config.speculative_config
        if spec and spec.method != "ngram":
            self.draft_network = DraftNetwork(self.runner.model, self.runner.vllm_config)

    def prepare(self) -> None:
        self.runner.take_draft_token_ids = self._take_drafts  # vLLM's worker asks the runner.
        if self.draft_network:
            self.draft_network.prepare_graphs()

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since a draft network is packed and recorded with the model."""

    def warm_up(self) -> None:
        if self.draft_network:
            self.draft_network.dummy_run(1)

    def capture(self, prefill_tokens: int) -> None:
        if self.draft_network and self.draft_network.graphs:
            self.draft_network.graphs.capture(self.draft_network.dummy_run)

    def close(self) -> None:
        self.drafter = self.draft_network = None

    def around_networks(self, proceed: Proceed) -> Networks:
        if not (draft := self.draft_network):
            return proceed()
        if draft.is_head:  # It shares the model's weights, so they are packed as one.
            return [(nn.ModuleList([self.runner.model, draft.model]), self.runner.model_config)]
        return [*proceed(), (draft.model, draft.model_config)]

    def _make_drafter(self) -> Drafter:
        runner, spec = self.runner, self.runner.vllm_config.speculative_config
        if not (network := self.draft_network):
            return NgramDrafter(runner.req_states, spec.prompt_lookup_min, spec.prompt_lookup_max)
        network.use_cache(runner.kv_cache_config, runner.block_tables)
        arguments = network, runner.req_states, runner.sampler.sampling_states
        if network.is_head:
            return HeadDrafter(*arguments)
        layers = runner.get_kv_cache_layer_configs()
        managers = {layer.manager_cls for name, layer in layers.items() if name in network.layers}
        return ModelDrafter(*arguments, keeps_blocks=managers <= {FullAttentionManager})

    def cache_ready(self) -> None:
        runner, self.drafter = self.runner, self._make_drafter()
        layers = runner.compilation_config.static_forward_context
        self._rollback = StateRollback(layers, runner.kv_cache_config, runner.block_tables)
        self._proposals: dict[int, Proposal] = {}
        self._next_drafts: DraftTokenIds | None = None

    @torch.inference_mode()
    def ready(self) -> None:
        """Times the target and the drafter, to set the budget."""
        assert self.drafter
        # Random tokens, because a step on experts costs more the more of them it uses.
        step = _measure(
            lambda rows: self.runner.model.compute_logits(
                self.runner._dummy_run(rows, randomize_inputs=True)[1]
            ),
            self.runner.max_num_tokens,
        )
        draft = Cost([1], [0])
        if network := self.draft_network:
            draft = _measure(
                lambda rows: network.model.compute_logits(network.dummy_run(rows)),
                network.max_tokens,
            )
        self.budget = Budget(self.drafter.priors, self.runner.max_num_reqs, step, draft)
        shares = step(4) / step(1), draft(1) / step(1)
        logger.info(
            "Verifying 3 drafts takes %.2f plain steps, and making one takes %.2f.", *shares
        )

    def around_add_requests(self, proceed: Proceed, scheduler_output: SchedulerOutput) -> None:
        proceed(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            assert self.drafter
            slot = self.runner.req_states.req_id_to_index[request.req_id]
            self._proposals.pop(slot, None)
            self.budget.add_request(slot)
            self.drafter.add_request(slot)

    def around_execute_model(
        self, proceed: Proceed, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        if self.drafter:
            scheduler_output = verification.without_padding(scheduler_output)
            self._drafts = scheduler_output.scheduled_spec_decode_tokens
            self._most_drafts = scheduler_output.num_spec_tokens_to_schedule
        return proceed(scheduler_output, *args, **kwargs)

    def around_prepare_inputs(self, proceed: Proceed, *args: Any, **kwargs: Any) -> InputBatch:
        batch = proceed(*args, **kwargs)
        if self._drafts:
            verification.add_drafts(batch, self._drafts, self.runner.req_states)
        return batch

    def around_forward(self, proceed: Proceed) -> Any:
        """Returns the model's output, and stores the inner layers' states that EAGLE-3 adds."""
        result = proceed()
        if self.draft_network and isinstance(result, tuple):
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
        return result

    def around_sample_tokens(self, proceed: Proceed, grammar_output: GrammarOutput | None) -> Any:
        state = self.runner.execute_model_state
        output = proceed(grammar_output)
        if self.drafter and output:
            self._settle_drafts(state.input_batch, output)
            # Some models return whole buffers, of which only the first rows are this step's.
            tokens = state.input_batch.num_tokens
            features = [x[:tokens] for x in self._auxiliary or [state.hidden_states]]
            self._propose(self.drafter, state.input_batch, output, features)
        return output

    def _settle_drafts(self, batch: InputBatch, output: ModelRunnerOutput) -> None:
        rows = batch.req_ids, batch.idx_mapping_np.tolist(), batch.num_computed_tokens_np.tolist()
        for name, slot, first, drawn in zip(*rows, output.sampled_token_ids, strict=True):
            if name in self._drafts:
                self._rollback.keep(slot, first, 1 + len(self._drafts[name]), len(drawn))
            if proposal := self._proposals.pop(slot, None):
                self.budget.learn(proposal, drawn)

    def _propose(
        self,
        drafter: Drafter,
        batch: InputBatch,
        output: ModelRunnerOutput,
        features: Sequence[Tensor],
    ) -> None:
        slots, requests = batch.idx_mapping_np, self.runner.req_states
        ends = requests.max_seq_len[slots].clip(max=self.runner.max_model_len)
        left = ends - requests.total_len.numpy()[slots] - 1  # A step also draws a token of its own.
        rows = batch.req_ids, slots.tolist(), left.clip(0, self._most_drafts).tolist()
        by_name = {
            name: Proposal(slot, room)
            for name, slot, room, drawn in zip(*rows, output.sampled_token_ids, strict=True)
            if drawn
        }
        proposals = list(by_name.values())
        try:
            # A step that was run again request by request has no inner states for the whole batch.
            if not (self._auxiliary and self.runner.has_retried):
                drafter.propose(proposals, self.budget, batch, features)
        except Exception as error:
            slow_paths.note(
                f"Drafting raised {type(error).__name__}, so some steps have no drafts."
            )
            logger.exception("Drafting failed.")
        self._proposals |= {proposal.slot: proposal for proposal in proposals}
        self._next_drafts = DraftTokenIds(list(by_name), self.budget.to_verify(proposals))

    def _take_drafts(self) -> DraftTokenIds | None:
        drafts, self._next_drafts = self._next_drafts, None
        return drafts
