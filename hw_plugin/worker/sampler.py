"""vLLM's CPU sampler, with the passes over the vocabulary done by our kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import CPUSampler, SamplerOutput
from vllm.v1.worker.cpu.states import CPURequestState

from hw_plugin.formats.checkpoints.readers import stored_scheme
from hw_plugin.hooks.errors import STAND_IN, StepError
from hw_plugin.native import library, ops
from hw_plugin.worker import logits_processors

_ALL_BANNED = StepError(
    "No token is left to sample: allowed_token_ids, bad_words, logit_bias, min_tokens and the "
    "structured output together rule out every one. Loosen them.",
    bad_request=True,
    spoils_kv=False,
)
_OVERFLOWED_BY_OPTIONS = StepError(
    "This request's repetition_penalty, logit_bias or temperature takes the logits past the range "
    "of float32. Use milder values.",
    bad_request=True,
    spoils_kv=False,
)


def _only_draws(params: SamplingParams) -> bool:
    """Whether temperature, top-k and top-p are all that these SamplingParams do to the logits."""
    return not (
        params.min_p
        or params.min_tokens
        or params.logit_bias
        or params.allowed_token_ids
        or params.bad_words_token_ids
        or params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
        or params.thinking_token_budget is not None
    )


class HwSampler(CPUSampler):
    def __init__(self, config: VllmConfig, requests: CPURequestState) -> None:
        model = config.model_config
        super().__init__(
            config,
            requests.max_num_reqs,
            requests.vocab_size,
            requests.device,
            requests,
            logprobs_mode=model.logprobs_mode,
            enable_trace_replay=model.enable_trace_replay,
            return_sampling_mask=model.return_sampling_mask,
        )
        self._reports_processed = (
            model.logprobs_mode in PROCESSED_LOGPROBS_MODES or model.return_sampling_mask
        )
        self._reports_more = (
            self.compute_nans or model.return_sampling_mask or model.enable_trace_replay
        )
        self._custom = logits_processors.build(config, requests)
        self._has_failed = np.zeros(requests.max_num_reqs, dtype=bool)
        self.logits_processors += (
            logits_processors.Stage(each, self._has_failed) for each in self._custom
        )
        self._only_draws = np.ones(requests.max_num_reqs, dtype=bool)
        self._only_a_token = np.zeros(requests.max_num_reqs, dtype=bool)
        # Only a GGUF file's list: transformers' own is the concern of each model's class.
        suppressed = stored_scheme(model).get("suppressed_tokens")
        self._suppressed = torch.tensor(suppressed) if suppressed else None
        # The rows of the last batch that had no token to draw. None blames the model's logits.
        self.failures: dict[int, StepError | None] = {}

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        # vLLM has asked its own processors. Every one of the user's must hear of the request too.
        self._has_failed[req_idx] = sampling_params.extra_args is STAND_IN
        custom = [] if self._has_failed[req_idx] else self._custom
        wanted = [each.add_request(req_idx, sampling_params) for each in custom]
        for each in custom:
            each.apply_staged_writes()
        self.needs_logits_processing[req_idx] |= any(wanted)
        self._only_draws[req_idx] = _only_draws(sampling_params) and not any(wanted)
        scored = sampling_params.logprobs is not None or sampling_params.logprob_token_ids
        self._only_a_token[req_idx] = self._only_draws[req_idx] and not scored

    def __call__(self, logits: Tensor, input_batch: InputBatch) -> SamplerOutput:
        if self._suppressed is not None:
            logits.index_fill_(1, self._suppressed, -torch.inf)
        requests = input_batch.idx_mapping_np
        has_drafts = len(logits) > len(requests)
        if self._reports_more or has_drafts or not self._only_a_token[requests].all():
            output = super().__call__(logits, input_batch)
            if output.logprobs_tensors is not None:
                self._rank_ties_alone(
                    output.logprobs_tensors.logprob_token_ids,
                    input_batch.expanded_idx_mapping.numpy(),
                )
            return output
        # vLLM's bookkeeping here is a dozen torch calls, which a small model's step feels.
        lengths, states = input_batch.seq_lens.numpy(), self.sampling_states
        options = states.temperature, states.seeds, torch.from_numpy(lengths - 1)
        tokens = ops.sample(logits, input_batch.idx_mapping, *options, states.top_k, states.top_p)
        self._note_failures(tokens, logits)
        kept = (lengths >= self.req_states.prefill_len_np[requests]).astype(np.int32)
        counts = torch.from_numpy(kept), torch.from_numpy(np.zeros_like(kept))
        return SamplerOutput(tokens.view(-1, 1), None, None, *counts)

    def sample(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        pos: Tensor,
        *rest: Any,
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        raw = logits
        if self._reports_processed or not self._only_draws[idx_mapping_np].all():
            batch: tuple[Any, ...] = expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, *rest
            logits = self.apply_sampling_params(logits, *batch, skip_top_k_top_p=True)  # type: ignore[misc]
        # vLLM returns a copy, divided by the temperature, unless it had nothing to do.
        processed = logits is not raw
        states = self.sampling_states
        options = states.temperature, states.seeds, pos, states.top_k, states.top_p
        mask = processed and self._reports_processed
        tokens = ops.sample(logits, expanded_idx_mapping, *options, divide=not processed, mask=mask)
        self._note_failures(tokens, raw)
        if return_logprobs:
            self._scored = [logits if self.logprobs_mode in PROCESSED_LOGPROBS_MODES else raw]
        return tokens, logits

    def _note_failures(self, tokens: Tensor, raw_logits: Tensor) -> None:
        """Puts token 0 where the kernel found none, so that the rest of the step can run."""
        drawn, self.failures = tokens.numpy(), {}
        for row in np.flatnonzero(drawn < 0).tolist():
            if not raw_logits[row].max() < torch.inf:  # NaN fails this comparison too.
                self.failures[row] = None
            elif drawn[row] == ops.ALL_BANNED:
                self.failures[row] = _ALL_BANNED
            else:
                self.failures[row] = _OVERFLOWED_BY_OPTIONS
            drawn[row] = 0

    def _rank_ties_alone(self, top_ids: Tensor, requests: np.ndarray) -> None:
        """Redoes topk with each request's own k, as ties depend on k and vLLM uses the largest."""
        counts, logits = self.sampling_states.num_logprobs[requests], self._scored.pop()
        listed = self.logprob_token_ids_state.num_token_ids_np[requests]
        for row in np.flatnonzero((counts > 0) & (counts < counts.max()) & (listed == 0)):
            top_ids[row, 1 : 1 + counts[row]] = logits[row].topk(counts[row]).indices


class HwStructuredOutputs:
    """Stands in for vLLM's CPUStructuredOutputsWorker, which unpacks every bit into an int64."""

    def apply_grammar_bitmask(
        self, logits: Tensor, input_batch: InputBatch, request_ids: list[str], bitmask: np.ndarray
    ) -> None:
        if not request_ids:
            return
        starts = input_batch.cu_num_logits_np.tolist()
        rows_of = dict(zip(input_batch.req_ids, map(range, starts, starts[1:]), strict=True))
        rows = torch.tensor([row for name in request_ids for row in rows_of[name]])
        if len(bitmask) > len(rows):  # Each request has a mask for every draft that it might have.
            masks = zip(np.split(bitmask, len(request_ids)), request_ids, strict=True)
            bitmask = np.concatenate([own[: len(rows_of[name])] for own, name in masks])
        # Our LM head gives float32, but a model may compute its logits some other way.
        masked = logits.float()
        library.call("mask_logits", masked, rows, torch.from_numpy(bitmask))
        if masked is not logits:
            logits.copy_(masked)
