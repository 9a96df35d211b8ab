"""The model runner's side of multi-step decoding: the passes after a step's first.

Within one KV block, a decode pass differs from the one before only in its tokens, and in positions,
lengths and cache slots that are one higher. So the first pass's inputs are kept and moved on in
place, and vLLM's preparation of them is not repeated.
"""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from torch import Tensor, nn
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.v1.attention.backend import AttentionType
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.kv_connector import NO_OP_KV_CONNECTOR

from hw_plugin.features.multi_step.policy import PlannedStep
from hw_plugin.hooks.worker import Proceed, WorkerHooks
from hw_plugin.layers.attention import HwAttentionMetadata


def _joined(outputs: list[ModelRunnerOutput]) -> ModelRunnerOutput:
    """Returns the first pass's output, with the tokens and log-probabilities of all passes."""
    first = outputs[0]
    for later in outputs[1:]:
        for tokens, more in zip(first.sampled_token_ids, later.sampled_token_ids, strict=True):
            tokens += more
    scores = [output.logprobs for output in outputs if output.logprobs]
    first.logprobs = None
    # A request that fails in the last pass no longer counts towards how many that pass has.
    if len(scores) == len(outputs):
        width = scores[-1].logprobs.shape[1]
        passes = [(ids[:, :width], values[:, :width], ranks) for ids, values, ranks, *_ in scores]
        ids, values, ranks = (np.stack(parts, axis=1) for parts in zip(*passes, strict=True))
        starts = list(range(0, ranks.size + 1, len(outputs)))
        rows = ids.reshape(ranks.size, -1), values.reshape(ranks.size, -1), ranks.ravel()
        first.logprobs = LogprobsLists(*rows, starts)
    return first


class LaterPasses(WorkerHooks):
    plan: PlannedStep | None = None  # The step that is running, if it may have several passes.

    def prepare(self) -> None:
        model = self.runner.model
        # Ahead of any hook that derives more inputs from the tokens, since each pass has its own.
        model.register_forward_pre_hook(self._keep_inputs, with_kwargs=True, prepend=True)

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since nothing is kept from one step to the next."""

    def before_step(self, step: SchedulerOutput) -> None:
        self.plan = step if isinstance(step, PlannedStep) else None

    def _keep_inputs(self, model: nn.Module, args: object, inputs: dict[str, Any]) -> None:
        if self.plan:
            self._inputs, self._context = dict(inputs), get_forward_context()

    def _growing_tensors(self, batch: InputBatch) -> Iterator[Tensor]:
        """Yields the tensors whose elements all rise by one each pass. Some share memory."""
        yield from (batch.positions, batch.seq_lens)
        by_layer = cast("dict[str, HwAttentionMetadata]", self._context.attn_metadata)
        for name, metadata in {id(own): (name, own) for name, own in by_layer.items()}.values():
            layer = self._context.no_compile_layers[name]
            # Cross-attention's keys are the encoder's, which do not grow.
            if getattr(layer, "attn_type", None) != AttentionType.ENCODER_DECODER:
                yield from (metadata.seq_lens, metadata.slot_mapping)
                if metadata.visible is not None:
                    yield metadata.visible

    def _forward(self, batch: InputBatch) -> Tensor:
        state, requests = self.runner.model_state, self.runner.req_states
        inputs = dict(self._inputs)
        if inputs["inputs_embeds"] is not None:
            inputs["inputs_embeds"] = state.prepare_inputs_embeds({}, batch, requests)
        with override_forward_context(self._context):
            return self.runner.model(**inputs | state.prepare_inputs(batch, requests))

    def around_sample_tokens(self, proceed: Proceed, grammar_output: object) -> Any:
        """Samples the first pass, and then runs and samples the others that were planned."""
        if not self.plan:
            return proceed(grammar_output)
        passes, stop_tokens, self.plan = self.plan.passes, self.plan.stop_tokens, None
        state = self.runner.execute_model_state
        assert state
        batch = state.input_batch
        stops = [stop_tokens[name] for name in batch.req_ids]
        distinct = {tensor.data_ptr(): tensor for tensor in self._growing_tensors(batch)}
        growing = [batch.num_computed_tokens_np, *map(Tensor.numpy, distinct.values())]
        outputs = [proceed(grammar_output)]
        # The first pass has answered the scheduler for the connector.
        connector, self.runner.kv_connector = self.runner.kv_connector, NO_OP_KV_CONNECTOR
        while len(outputs) < passes and not (
            self.runner.errors.of_this_step or self.runner.has_retried
        ):
            tokens = [token for (token,) in outputs[-1].sampled_token_ids]
            if any(token in own for token, own in zip(tokens, stops, strict=True)):
                break
            batch.input_ids.numpy()[:] = tokens
            for array in growing:
                array += 1
            self.runner.execute_model_state = state._replace(hidden_states=self._forward(batch))
            outputs.append(proceed(grammar_output))
        self.runner.kv_connector = connector
        self.runner.report.passes = len(outputs)
        return _joined(outputs)
