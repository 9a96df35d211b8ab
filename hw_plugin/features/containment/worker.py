"""The worker's side: an exception fails only the requests that it belongs to.

When a stage of a step raises, that stage runs again for each request alone. Those that raise again
are reported to the scheduler, and zeros stand in for their results, so that the step keeps the
shape that the other ranks and the connectors expect. A request's result does not depend on its
batch, so the others get the very answer that they would have had.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.worker.cpu.ec_connector import NO_OP_EC_CONNECTOR
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.kv_connector import NO_OP_KV_CONNECTOR
from vllm.v1.worker.cpu.model_states.interface import ModelState
from vllm.v1.worker.cpu.pooling_runner import PoolingRunner
from vllm.v1.worker.cpu.states import CPURequestState

from hw_plugin.config import features
from hw_plugin.config.model import dtype_of, is_recurrent
from hw_plugin.config.subclassing import extend
from hw_plugin.features.containment import bad_outputs, lost_adapters
from hw_plugin.graph.signature import flatten, unflatten
from hw_plugin.hooks.errors import STAND_IN, StepError
from hw_plugin.hooks.worker import Proceed, WorkerHooks, step_of
from hw_plugin.parallel.consensus import raise_unless_on_every_rank

_LOST_STATE = StepError(
    "The model raised in a step that had begun to change this request's recurrent state. The "
    "fault may be another request's, so try again."
)


def _step_of(counts: dict[str, int], media: dict[str, list[int]]) -> SchedulerOutput:
    step = step_of(counts)
    step.scheduled_encoder_inputs = {name: media[name] for name in counts if name in media}
    return step


# Each of these two passes one of vLLM's methods to a guard, which calls it.


class _GuardedEmbedding(ModelState):
    guard: Callable[[Callable[[], Any], InputBatch], Any]

    def prepare_inputs_embeds(
        self,
        scheduled_encoder_inputs: dict[str, list[int]],
        input_batch: InputBatch,
        req_states: CPURequestState,
    ) -> Any:
        embed = super().prepare_inputs_embeds  # type: ignore[safe-super]
        return self.guard(
            partial(embed, scheduled_encoder_inputs, input_batch, req_states), input_batch
        )


class _GuardedPooling(PoolingRunner):
    guard: Callable[..., Any]

    def pool(
        self, hidden_states: Tensor, input_batch: InputBatch, req_states: CPURequestState
    ) -> Any:
        return self.guard(super().pool, hidden_states, input_batch, req_states)


class Containment(WorkerHooks):
    _step: SchedulerOutput | None = None  # None in a dummy run.
    _retrying = False

    def prepare(self) -> None:
        runner = self.runner
        # Without that hijack, the scheduler would take the zeros for an answer.
        runner.errors.are_contained = features.hijack_works("failed_requests")
        self._outlives_adapters = runner.lora_config and features.hijack_works("lost_adapters")
        extend(runner.model_state, _GuardedEmbedding).guard = self._embed  # type: ignore[type-abstract]
        if runner.pooling_runner:
            extend(runner.pooling_runner, _GuardedPooling).guard = self._pool

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since nothing is kept from one step to the next."""

    def _check_can_retry(self, error: Exception) -> None:
        if self._step is None or self._retrying or not self.runner.errors.are_contained:
            raise error
        raise_unless_on_every_rank(error)

    def _prepare(self, step: SchedulerOutput) -> InputBatch:
        """Fills the runner's input buffers for `step`, and selects its adapters."""
        state, _ = self.runner.gather_batch_req_state(step, dummy_run=False)
        assert state
        batch = self.runner.prepare_inputs(step, state)
        if self.runner.lora_config:
            rows = batch.cu_num_logits_np[1:] - batch.cu_num_logits_np[:-1]
            requests = batch.req_ids, batch.idx_mapping_np, batch.num_scheduled_tokens
            self.runner._set_active_loras(*self.runner.lora_state.make_lora_inputs(*requests, rows))
        return batch

    @contextmanager
    def _each_alone(self) -> Iterator[list[tuple[str, SchedulerOutput, slice]]]:
        """Yields a list of each request's id, a step of it alone, and its slice of the batch."""
        step: Any = self._step
        batch, media = self._prepare(step), step.scheduled_encoder_inputs
        starts = batch.query_start_loc_np.tolist()
        parts = [
            (name, _step_of({name: stop - start}, media), slice(start, stop))
            for name, start, stop in zip(batch.req_ids, starts, starts[1:], strict=False)
        ]
        connectors = self.runner.kv_connector, self.runner.ec_connector
        self.runner.kv_connector, self.runner.ec_connector = NO_OP_KV_CONNECTOR, NO_OP_EC_CONNECTOR
        self._retrying = self.runner.has_retried = True
        try:
            yield parts
        finally:
            self._retrying = False
            self.runner.kv_connector, self.runner.ec_connector = connectors
        self._prepare(step)

    def around_set_active_loras(self, proceed: Proceed, *args: Any, **kwargs: Any) -> None:
        if self._outlives_adapters and self._step is not None:
            return lost_adapters.activate(self.runner, proceed, *args)
        proceed(*args, **kwargs)

    def around_dummy_run(self, proceed: Proceed, num_tokens: int, **options: Any) -> Any:
        self._step = None  # It selects adapters before it comes to execute_model.
        return proceed(num_tokens, **options)

    def around_update_pp_decode_requests(self, proceed: Proceed) -> None:
        if not self._retrying:  # It takes the next sampled tokens from a queue.
            proceed()

    def around_add_requests(self, proceed: Proceed, scheduler_output: SchedulerOutput) -> None:
        def add(request: NewRequestData) -> bool:
            one = copy.copy(scheduler_output)
            one.scheduled_new_reqs = [request]
            proceed(one)
            return True

        for new in scheduler_output.scheduled_new_reqs:
            admit = partial(add, new)
            if not self.runner.errors.attempt(new.req_id, "Admission", admit, spoils_kv=True):
                add(self._blank(new))

    def _blank(self, request: NewRequestData) -> Any:
        """Returns a placeholder that the runner will accept, for a request that it rejected."""
        tokens, pooling = [0] * len(request.prefill_token_ids), self.runner.pooling_runner
        return dataclasses.replace(
            request,
            prompt_token_ids=tokens[: request.prompt_len],
            prefill_token_ids=tokens,
            mm_features=[],
            prompt_embeds=None,
            lora_request=None,
            sampling_params=request.sampling_params and self._blank_params(request.sampling_params),
            prompt_is_token_ids=None,
            pooling_params=PoolingParams(task=min(pooling.supported_tasks)) if pooling else None,
        )

    @staticmethod
    def _blank_params(params: SamplingParams) -> SamplingParams:
        # Pipeline stages work out from max_tokens whether to exchange a sampled token.
        return SamplingParams(max_tokens=params.max_tokens, extra_args=STAND_IN)

    def around_execute_model(
        self,
        proceed: Proceed,
        scheduler_output: SchedulerOutput,
        intermediate_tensors: IntermediateTensors | None = None,
        dummy_run: bool = False,
        *args: bool,
        **options: bool,
    ) -> Any:
        self._step, self._execute = None if dummy_run else scheduler_output, proceed
        self._received, self._embedding_failed = intermediate_tensors, False
        self.runner.errors.of_this_step.clear()
        self.runner.has_retried = False
        return proceed(scheduler_output, intermediate_tensors, dummy_run, *args, **options)

    def _embed(self, embed: Callable[[], Any], batch: InputBatch) -> Any:
        try:
            return embed()
        except Exception as error:
            self._check_can_retry(error)
            if self.runner.dp_size > 1:
                if not self.runner.supports_mm_inputs:
                    raise
                return self._embed_without_media(batch, error)
            self._embedding_failed = True
            return None

    def _embed_without_media(self, batch: InputBatch, error: Exception) -> Tensor:
        """Fails every prompt with media and embeds only text, as lockstep ranks cannot retry."""
        runner, cache = self.runner, self.runner.encoder_cache
        for name, prefilling in zip(batch.req_ids, batch.is_prefilling_np, strict=True):
            if prefilling and cache is not None and cache.mm_features[name]:
                runner.errors.add(name, StepError(f"Encoding this step's media failed: {error!r}"))
        ids = batch.input_ids.clamp(max=runner.vocab_size - 1)
        nowhere = torch.zeros_like(ids, dtype=torch.bool)
        return runner.model_state.encoder_runner.get_inputs_embeds(ids, [], nowhere)[: len(ids)]

    def around_forward(self, forward: Proceed) -> Any:
        if self._retrying or not self._embedding_failed:
            try:
                return forward()
            except Exception as error:
                if self.runner.dp_size > 1:  # The other ranks wait in one of its collectives.
                    raise
                self._check_can_retry(error)
        return self._forward_each_alone()

    def _has_lost_its_state(self, step: SchedulerOutput) -> bool:
        """Whether a retry would feed the same tokens into a recurrent state twice. KV is safe."""
        if self._embedding_failed or not is_recurrent(self.runner.model_config):
            return False
        return bool(self._prepare(step).num_computed_tokens_np[0])

    def _forward_each_alone(self) -> Any:
        received = self._received
        if received is not None:  # Each run overwrites the buffer that they may be in.
            received = type(received)({key: x.clone() for key, x in received.items()})

        def run(step: SchedulerOutput, tokens: slice, dummy: bool = False) -> Any:
            given = None if received is None else received[tokens]
            result = self._execute(step, given, dummy)
            if self.runner.is_last_pp_rank:
                assert self.runner.execute_model_state
                result = self.runner.execute_model_state.hidden_states
            signature, tensors = flatten(result)
            return signature, [tensor.clone() for tensor in tensors]

        with self._each_alone() as parts:
            # If even a made-up token fails, the fault is no request's, and the engine ends.
            signature, samples = run(_step_of({"dummy": 1}, {}), slice(1), dummy=True)
            whole = [x.new_zeros(parts[-1][2].stop, *x.shape[1:]) for x in samples]
            for name, step, tokens in parts:
                if self._has_lost_its_state(step):
                    self.runner.errors.add(name, _LOST_STATE)
                    continue
                result = self.runner.errors.attempt(
                    name, "The model", partial(run, step, tokens), spoils_kv=True
                )
                for target, part in zip(whole, result[1] if result else (), strict=False):
                    target[tokens] = part
        return unflatten(signature, whole)

    def around_sample(
        self,
        sample: Proceed,
        hidden_states: Tensor,
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> Any:
        try:
            return sample(hidden_states, input_batch, grammar_output)
        except Exception as error:
            self._check_can_retry(error)

        def grammar_of(names: set[str]) -> GrammarOutput | None:
            if grammar_output is None:
                return None
            listed = grammar_output.structured_output_request_ids
            rows = [row for row, name in enumerate(listed) if name in names]
            masks = grammar_output.grammar_bitmask  # With drafts, several for each request.
            chosen = masks.reshape(len(listed), -1, masks.shape[1])[rows]
            return GrammarOutput([listed[r] for r in rows], chosen.reshape(-1, masks.shape[1]))

        healthy = set()
        with self._each_alone() as parts:
            for name, step, tokens in parts:
                arguments = hidden_states[tokens], self._prepare(step), grammar_of({name})
                if self.runner.errors.attempt(name, "Sampling", partial(sample, *arguments)):
                    healthy.add(name)
                else:
                    hidden_states[tokens] = 0
                    index = self.runner.req_states.req_id_to_index[name]
                    assert self.runner.sampler
                    self.runner.sampler.add_request(index, SamplingParams(extra_args=STAND_IN))
        return sample(hidden_states, input_batch, grammar_of(healthy))

    def _fail_not_finite(self, request: str) -> None:
        runner, cache = self.runner, self.runner.encoder_cache
        media = cache.mm_features[request] if cache is not None else ()
        runner.errors.add(request, bad_outputs.not_finite(media, dtype_of(runner.model_config)))

    def around_sample_tokens(self, proceed: Proceed, grammar_output: GrammarOutput | None) -> Any:
        """Fails the requests that had no token to draw, or whose scores are not numbers."""
        output, sampler = proceed(grammar_output), cast(Any, self.runner.sampler)
        if output is None or sampler is None:
            return output
        for row, error in sampler.failures.items():
            # A row in the middle of a prompt is drawn from too, and its token thrown away.
            if error and output.sampled_token_ids[row]:
                self.runner.errors.add(output.req_ids[row], error)
            elif not error:
                self._fail_not_finite(output.req_ids[row])
        scored = {
            name: found.logprobs for name, found in output.prompt_logprobs_dict.items() if found
        }
        for name, scores in (*scored.items(), *output.prompt_token_id_logprobs_dict.items()):
            if scores.isnan().any():
                self._fail_not_finite(name)
        return output

    def around_pool(self, proceed: Proceed) -> Any:
        """Fails the requests whose pooled outputs are not numbers."""
        output = proceed()
        results: list[Tensor | None] = (output and output.pooler_output) or []
        given = [result.flatten() for result in results if result is not None]
        if given and not torch.cat(given).isfinite().all():  # One check serves a healthy batch.
            for name, result in zip(output.req_ids, results, strict=True):
                if result is not None and not result.isfinite().all():
                    self._fail_not_finite(name)
        return output

    def _pool(
        self,
        pool: Callable[..., Any],
        hidden_states: Tensor,
        batch: InputBatch,
        states: CPURequestState,
    ) -> Any:
        assert self.runner.pooling_runner
        # Poolers keep the earlier chunks of a prompt here, and a failed call may have changed it.
        poolers = self.runner.pooling_runner.pooling_states
        chunks = [poolers[i].hidden_states_cache for i in batch.idx_mapping_np]
        saved = [list(kept) for kept in chunks]
        try:
            return pool(hidden_states, batch, states)
        except Exception as error:
            self._check_can_retry(error)
        outputs, finished = [], []
        with self._each_alone() as parts:
            for (name, step, tokens), kept, before in zip(parts, chunks, saved, strict=True):
                kept[:] = before
                arguments = hidden_states[tokens], self._prepare(step), states
                result = self.runner.errors.attempt(name, "Pooling", partial(pool, *arguments))
                outputs.append(result[0][0] if result else None)
                finished.append(bool(result and result[1][0]))
        return outputs, finished
