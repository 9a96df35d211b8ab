"""Prompt log-probabilities, one request and a few rows at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin.config.vllm_types import CPUPromptLogprobsWorker

# Rows of logits that exist at once. vLLM takes 1,024, of every request in the batch, which is
# 2 GB for a large vocabulary. At this many the LM head is already bound by arithmetic.
ROWS = 64
# For each logit: itself in float32, logsumexp's temporary, and the int64 that counts its rank.
BYTES_PER_LOGIT = 4 + 4 + 1 + 8

LogitsFunction = Callable[[Tensor], Tensor]
# Takes a request's id, the name of the stage and the work, and returns None if that raised.
Attempt = Callable[[str, str, Callable[[], Any]], Any]


def _pieces(batch: InputBatch, index: int) -> Iterator[tuple[InputBatch, slice]]:
    """Yields one request's tokens as batches of up to ROWS, each with its slice of rows."""
    first, last = batch.query_start_loc_np[index : index + 2].tolist()
    own = slice(index, index + 1)
    for start in range(first, last, ROWS):
        count = min(ROWS, last - start)
        bounds = np.array([0, count], np.int32)
        done = batch.num_computed_prefill_tokens_np[own] + (start - first)
        piece = dataclasses.replace(
            batch,
            req_ids=batch.req_ids[own],
            num_reqs=1,
            idx_mapping=batch.idx_mapping[own],
            idx_mapping_np=batch.idx_mapping_np[own],
            num_scheduled_tokens=bounds[1:],
            num_tokens=count,
            query_start_loc=torch.from_numpy(bounds),
            query_start_loc_np=bounds,
            prefill_len_np=batch.prefill_len_np[own],
            num_computed_prefill_tokens_np=done,
        )
        yield piece, slice(start, start + count)


class PiecewisePromptLogprobs:
    """Stands in for vLLM's CPUPromptLogprobsWorker, and gives it each step's work in pieces."""

    def __init__(self, worker: CPUPromptLogprobsWorker, attempt: Attempt) -> None:
        self._worker, self._attempt = worker, attempt
        self.add_request, self.remove_request = worker.add_request, worker.remove_request

    def is_wanted_for(self, request: str) -> bool:
        worker = self._worker
        return request in worker.in_progress_prompt_logprobs or request in worker.token_id_scores

    def _each_piece(
        self,
        batch: InputBatch,
        wanted: Collection[str],
        compute: Callable[[InputBatch, slice], dict[str, Any]],
    ) -> dict[str, Any]:
        results: dict[str, Any] = {}

        def run(index: int) -> None:
            for piece, rows in _pieces(batch, index):
                results.update(compute(piece, rows))

        for index, name in enumerate(batch.req_ids if wanted else ()):
            if name in wanted:
                self._attempt(name, "Scoring the prompt", partial(run, index))
        return results

    def compute_prompt_logprobs(
        self,
        logits_fn: LogitsFunction,
        hidden_states: Tensor,
        input_batch: InputBatch,
        all_token_ids: Tensor,
        num_computed_tokens: Tensor,
        prompt_lens: np.ndarray,
    ) -> dict[str, Any]:
        def compute(piece: InputBatch, rows: slice) -> dict[str, Any]:
            computed = num_computed_tokens.clone()
            computed[piece.idx_mapping] = int(piece.num_computed_prefill_tokens_np[0])
            return self._worker.compute_prompt_logprobs(
                logits_fn, hidden_states[rows], piece, all_token_ids, computed, prompt_lens
            )

        wanted = self._worker.in_progress_prompt_logprobs if input_batch.has_prefill else ()
        return self._each_piece(input_batch, wanted, compute)

    def compute_prompt_token_id_logprobs(
        self,
        logits_fn: LogitsFunction,
        hidden_states: Tensor,
        input_batch: InputBatch,
        prompt_lens: np.ndarray,
    ) -> dict[str, Any]:
        def compute(piece: InputBatch, rows: slice) -> dict[str, Any]:
            return self._worker.compute_prompt_token_id_logprobs(
                logits_fn, hidden_states[rows], piece, prompt_lens
            )

        return self._each_piece(input_batch, set(self._worker.token_id_scores), compute)
