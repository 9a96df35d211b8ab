"""The worker's half: from token ids to pooled outputs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.pooling_params import PoolingParams
from vllm.v1.pool.metadata import PoolingCursor, PoolingMetadata, PoolingStates
from vllm.v1.worker.cpu.model_states.encoder_only import EncoderOnlyModelState

from hw_plugin.hooks.worker import Runner
from hw_plugin.layers.attention import HwAttentionMetadata

Batch = Sequence[tuple[list[int], "PoolingParams"]]


def can_run(runner: Runner) -> bool:
    """Whether a text's token ids and types are all that this model's step needs."""
    pooling = runner.pooling_runner
    return bool(
        pooling
        and isinstance(runner.model_state, EncoderOnlyModelState)
        and not (runner.kv_cache_config.kv_cache_groups or runner.uses_inputs_embeds)
        and not any(
            pooling.model.pooler.get_pooling_updates(task).requires_token_ids
            for task in pooling.supported_tasks
        )
    )


class BatchRunner:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._positions = np.arange(runner.model_config.max_model_len)
        unused = torch.zeros(1, dtype=torch.int32)
        self._attention = HwAttentionMetadata(unused, unused, unused[None], unused.long())
        layers = runner.vllm_config.compilation_config.static_forward_context
        self._context = create_forward_context(
            dict.fromkeys(layers, self._attention), runner.vllm_config
        )

    def _inputs(self, batch: Batch, starts: np.ndarray) -> dict[str, Tensor | None]:
        tokens = itertools.chain.from_iterable(ids for ids, _ in batch)
        positions = np.concatenate([self._positions[: len(ids)] for ids, _ in batch])
        inputs: dict[str, Tensor | None] = {
            "input_ids": torch.from_numpy(np.fromiter(tokens, np.int32, len(positions))),
            "positions": torch.from_numpy(positions),
            "inputs_embeds": None,
            "intermediate_tensors": None,
        }
        if self._runner.takes_token_types:
            types = np.zeros(len(positions), np.int32)
            for start, (ids, params) in zip(starts, batch, strict=False):
                if second := (params.extra_kwargs or {}).get("compressed_token_type_ids"):
                    types[start : start + len(ids)][slice(*second)] = 1
            inputs["token_type_ids"] = torch.from_numpy(types)
        return inputs

    @torch.inference_mode()
    def run(self, batch: Batch) -> Tensor | list[Tensor]:
        """Runs the model on the batch, and returns each text's pooled output."""
        runner, model = self._runner, self._runner.model
        counts = np.array([len(ids) for ids, _ in batch], np.int32)
        firsts = np.array([0, *itertools.accumulate(counts)], np.int32)
        lengths, starts = torch.from_numpy(counts), torch.from_numpy(firsts)
        self._attention.query_start_loc, self._attention.seq_lens = starts, lengths
        runner.steps_run += 1
        with override_forward_context(self._context):
            # The model's own __call__ looks for the request at fault, among those of a step.
            hidden = nn.Module.__call__(model, **self._inputs(batch, firsts))
        ends = torch.from_numpy(firsts[:-1]), torch.from_numpy(firsts[1:] - 1)
        cursor = PoolingCursor(*ends, lengths, lengths, lengths, False, [True] * len(batch))
        params, states = [each for _, each in batch], [PoolingStates() for _ in batch]
        pooler: Any = model.pooler
        return pooler(hidden, PoolingMetadata(lengths, None, None, params, states, cursor))
