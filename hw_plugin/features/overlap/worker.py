"""Stands in for a model's forward pass, and runs it as two halves that take turns."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.v1.worker import ubatch_utils
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin.config.subclassing import extend
from hw_plugin.features.overlap import microbatches
from hw_plugin.graph.module_graphs import uses_second_arena
from hw_plugin.hooks.worker import WorkerHooks
from hw_plugin.layers import attention
from hw_plugin.layers.attention import HwAttentionMetadata
from hw_plugin.parallel import interleave

# Steps for which it is remembered whether they were split: as many as a scheduler profile holds.
HISTORY = 100_000


def _arguments_of(half: microbatches.Half, arguments: dict[str, Any]) -> dict[str, Any]:
    part = {
        name: value if value is None else value[half.tokens] for name, value in arguments.items()
    }
    return part | {"positions": arguments["positions"][..., half.tokens]}


class _Overlapped(nn.Module):
    split_or_run: Callable[..., object]

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.split_or_run(*args, **kwargs)


class Overlap(WorkerHooks):
    def prepare(self) -> None:
        runner = self.runner
        self._config, self._whole = runner.parallel_config, runner.model.forward
        self._helper = ThreadPoolExecutor(1, "hw-second-half", uses_second_arena.set, (True,))
        self._halves: Sequence[microbatches.Half] | None = None
        self.history: deque[bool] = deque(maxlen=HISTORY)  # Whether each step was split.
        extend(runner.model, _Overlapped).split_or_run = self._forward

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since both halves run the model's own forward pass."""

    def inputs_ready(self, batch: InputBatch, tables: Sequence[Tensor], slots: Tensor) -> None:
        """Chooses how to split this step's batch. Dummy runs skip this, and so run whole."""
        sizes, self._halves = self.runner.block_tables.block_sizes, None
        if ubatch_utils.check_ubatch_thresholds(
            self._config, batch.num_tokens, batch.num_tokens == batch.num_reqs
        ):
            groups = [
                (HwAttentionMetadata(batch.query_start_loc, batch.seq_lens, table, slot), size)
                for table, slot, size in zip(tables, slots, sizes, strict=True)
            ]
            self._halves = microbatches.choose(
                batch.query_start_loc_np, groups if batch.has_prefill else ()
            )
        self.history.append(bool(self._halves))

    @torch.inference_mode()
    def _run(self, half: microbatches.Half, arguments: dict[str, Any]) -> Tensor:
        by_layer = cast(dict[str, HwAttentionMetadata], get_forward_context().attn_metadata)
        groups = {id(whole): whole for whole in by_layer.values()}
        views = {key: microbatches.view(whole, half) for key, whole in groups.items()}
        with attention.narrowed(views):
            return self._whole(**_arguments_of(half, arguments))

    def _forward(self, *positional: Any, **arguments: Any) -> Any:
        halves, self._halves = self._halves, None
        if not halves:
            return self._whole(*positional, **arguments)
        runs = [functools.partial(self._run, half, arguments) for half in halves]
        results = interleave.alternate(runs, self._helper)
        return torch.cat(results if halves[0].tokens.start == 0 else results[::-1])


def split_history(worker: Any) -> list[bool]:
    return list(worker.model_runner.find(Overlap).history)
