"""The scheduler's side of speculative decoding: it gathers drafts, and chooses those to verify.

Drafts are made between steps, once the last step's tokens have gone to the clients.
"""

import time
import uuid
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor import Executor
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request, RequestStatus

from hw_plugin.config.model import has_own_clocks
from hw_plugin.features import speculation
from hw_plugin.features.speculation import grammars, rollback
from hw_plugin.features.speculation.budget import Budget, Prices, Proposal, Rate
from hw_plugin.features.speculation.lookup import LONGEST, Lookup, as_text
from hw_plugin.hooks.policy import Policy, Step, has_own_salt, stop_tokens

# The chance that the model spells forced text as we do, before any has been scored.
_FORCED_CHANCE = 0.85


@dataclass
class _Stream:
    """What is kept of one request from step to step."""

    scope: Hashable  # Only requests of one scope draft from each other's answers.
    stops: set[int]
    is_greedy: bool
    text: str = ""
    rate: Rate = field(default_factory=Rate)
    unscored: list[Proposal] = field(default_factory=list)

    @classmethod
    def of(cls, request: Request) -> "_Stream":
        params, adapter = request.sampling_params, request.lora_request
        assert params
        # An answer's speed shows what the table holds, so requests with no salt share nothing.
        owner = request.cache_salt if has_own_salt(request) else uuid.uuid4()
        scope = hash((owner, adapter and adapter.lora_name))
        return cls(scope, stop_tokens(request), not params.temperature)


class Drafting(Policy):
    hijacks = (speculation.HIJACK,)

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        config = scheduler.vllm_config
        spec = self._spec = config.speculative_config
        self._most = spec.num_speculative_tokens if spec else speculation.MOST_DRAFTS
        self.budget, self._spares = Budget(), rollback.SpareStates(scheduler.kv_cache_manager)
        self._is_timed = not has_own_clocks(config)
        self._lookup: Lookup | None = None
        if not spec or spec.method == "ngram":
            shortest = spec.prompt_lookup_min if spec else 1
            vocabulary = config.model_config.get_vocab_size()
            self._lookup = Lookup(self.budget, vocabulary, shortest or 1, remembers=not spec)
        # A network with a cache of its own must follow every step, even if it drafts nothing.
        self._has_network = self._follows_steps = False
        self._streams: dict[str, _Stream] = {}
        self._finished: Step | None = None
        self._only_decodes = False
        if spec:
            # Without such a table, vLLM pads some requests with drafts of -1 for a GPU's graphs.
            by_batch = [self._most] * (config.scheduler_config.max_num_seqs + 1)
            scheduler.dynamic_sd_lookup = scheduler.dynamic_sd_lookup or by_batch
        else:
            grammars.make_masks_for_drafts(scheduler.structured_output_manager, self._most)

    @staticmethod
    def applies(config: VllmConfig) -> object:
        return not speculation.why_off(config)

    def started(self, executor: Executor) -> None:
        found: Any = executor.collective_rpc("call_hook", args=("drafting_network",))[0]
        self._has_network, self._follows_steps, self.budget.drafts_at_once = found

    def before_schedule(self, step: Step) -> None:
        scheduler = self.scheduler
        step.one_pass |= self._follows_steps
        self._lent = self._spares.lend(scheduler.running, step.limits.tokens)
        step.borrowed_blocks = [b for own in self._lent.values() for group in own for b in group]
        if self._has_network and not self._spec:
            # The network writes KV ahead of the request, in blocks that nobody else needs.
            cache, running = scheduler.kv_cache_manager, len(scheduler.running)
            is_roomy = cache.block_pool.get_num_free_blocks() > (
                2 * running * cache.num_kv_cache_groups
            )
            is_settled = running == len(scheduler.requests) and self._only_decodes
            ahead = self._most + self.budget.drafts_at_once
            scheduler.num_lookahead_tokens = ahead if is_roomy and is_settled else 0

    def after_schedule(self, step: Step) -> None:
        output = step.output
        if self._lent:
            setattr(output, rollback.SPARES, self._lent)
        for name in output.finished_req_ids:
            self._streams.pop(name, None)
        self._drafts = sum(map(len, output.scheduled_spec_decode_tokens.values()))
        rows = len(output.num_scheduled_tokens) + self._drafts
        self._only_decodes = (
            0 < rows == output.total_num_scheduled_tokens and not output.scheduled_new_reqs
        )

    def before_update(self, step: Step) -> None:
        self._spares.take_back()
        if self._drafts:  # vLLM then counts them, and caches the blocks that they have filled.
            self.scheduler.num_spec_tokens = self._most

    def after_update(self, step: Step) -> None:
        if not self._spec:
            self.scheduler.num_spec_tokens = 0
        if self._only_decodes and self._is_timed:
            seconds = (time.perf_counter() - step.start) / step.passes
            self.budget.cost.observe(len(step.output.num_scheduled_tokens), self._drafts, seconds)
        if step.output.total_num_scheduled_tokens:
            self._finished = step

    def between_steps(self, executor: Executor) -> None:
        step, self._finished = self._finished, None
        if step:
            self._draft(step, self._learn(step), executor)

    def _learn(self, step: Step) -> list[Request]:
        """Scores the last drafts, and returns the requests that drew a token and go on."""
        going = []
        for name, drawn in zip(step.result.req_ids, step.result.sampled_token_ids, strict=False):
            request, stream = self.scheduler.requests.get(name), self._streams.get(name)
            # Streamed input goes on after a stop, and drafts would be scheduled with it.
            if not drawn or name in step.errors or (request and request.resumable):
                continue
            if stream:
                stream.text += as_text(drawn)
            elif request:
                stream = self._streams[name] = _Stream.of(request)
                stream.text = as_text(request.all_token_ids[:])
            else:
                continue
            while stream.unscored:
                self.budget.learn(stream.unscored.pop(), drawn, stream.rate)
            if self._lookup and self._lookup.answers:
                self._lookup.answers.learn(
                    stream.scope, stream.text[-LONGEST - len(drawn) :], len(drawn)
                )
            if request and request.status == RequestStatus.RUNNING:
                going.append(request)
        return going

    def _room(self, request: Request, most: int) -> int:
        if request.use_structured_output and not (self._spec or grammars.can_roll_back(request)):
            return 0
        left = min(
            request.max_tokens - request.num_output_tokens,
            self.scheduler.max_model_len - request.num_tokens,
        )
        return self._spares.room(request, min(most, left - 1))  # A step draws one of its own too.

    def _look_up(self, request: Request, room: int, least: float) -> Proposal:
        proposal, stream = Proposal(request.request_id, room), self._streams[request.request_id]
        if room and request.use_structured_output and not self._spec and least < _FORCED_CHANCE:
            with speculation.drafts_may_fail():
                manager = self.scheduler.structured_output_manager
                for depth, token in enumerate(grammars.forced_tokens(manager, request, room)):
                    proposal.add([self.budget.guess(token, ("forced", depth > 0), _FORCED_CHANCE)])
        if self._lookup:
            self._lookup.extend(proposal, stream.scope, stream.text, stream.is_greedy, least)
        return proposal

    def _ask_network(
        self, found: Sequence[Proposal], prices: Prices, executor: Executor
    ) -> list[Proposal]:
        """Returns the network's drafts for the requests whose lookups gain less than is usual."""
        asked = []
        for proposal in found:
            best = prices.best(proposal.chances)
            profit = sum(proposal.chances[i] for i in best) - prices.rows[len(best)]
            if profit > max(self.budget.speedup - 1, 0.25):
                prices.taken += len(best)
            else:
                usual = self.budget.usual_chance(self._streams[proposal.name].rate)
                asked.append(Proposal(proposal.name, proposal.room, usual))
        if not (self._follows_steps or prices.worth_extending(asked, 0)):
            return []
        prices.bands, start = self.budget.band_chances(), time.perf_counter()
        made: Any = executor.collective_rpc("call_hook", args=("draft", asked, prices))[0]
        if self._only_decodes and self._is_timed:
            self.budget.observe_drafting(made, time.perf_counter() - start)
        return [proposal for proposal in made if proposal.tokens]

    def _draft(self, step: Step, going: Sequence[Request], executor: Executor) -> None:
        scheduler, count = self.scheduler, max(len(going), 1)
        usual = 0 if step.is_measured else self._most
        most = step.output.num_spec_tokens_to_schedule if self._spec else usual
        spare_rows = max(scheduler.max_num_scheduled_tokens - len(scheduler.running), 0)
        prices = self.budget.prices(count, min(count * most, spare_rows))
        least = prices.least()
        found = [self._look_up(request, self._room(request, most), least) for request in going]
        # A profile has a row for each pass of the model, and none for those of its copy.
        asks = self._follows_steps or (self._has_network and not step.one_pass)
        made = self._ask_network(found, prices, executor) if asks else []
        chosen = {}
        for proposal in (*found, *made):
            if proposal.tokens:
                stream = self._streams[proposal.name]
                # No token after a stop may enter the cache, or a hybrid's state.
                stops = (n for n, token in enumerate(proposal.tokens) if token in stream.stops)
                proposal.cut(next(stops, proposal.room))
                stream.unscored.append(proposal)
                chosen[proposal.name] = proposal
        drafts = self.budget.to_verify([*chosen.values()], prices, count)
        if any(drafts):
            scheduler.update_draft_token_ids(DraftTokenIds([*chosen], drafts))
