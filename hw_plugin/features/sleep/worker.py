"""Sleep mode: gives a worker's memory back to the host, and takes it again at the same addresses.

The graphs hold those addresses, so they stay valid. The weights wait in a file that has no name,
which no crash can leave behind, and come back without being loaded or packed again.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn
from vllm import envs

from hw_plugin.hooks.worker import WorkerHooks
from hw_plugin.layers.linear import PackedWeight
from hw_plugin.native import pages
from hw_plugin.parallel.consensus import first_of_any_rank


def _tensors(weight: Tensor) -> list[Tensor]:
    if isinstance(weight, PackedWeight):
        return [part.packed.data for part in weight.parts]
    return [weight.data] if weight.is_cpu and weight.is_contiguous() else []


def _weights(models: Iterable[nn.Module]) -> Iterator[Tensor]:
    """Yields each weight as a flat view of bytes, and tied weights only once."""
    found = (each for model in models for weight in model.parameters() for each in _tensors(weight))
    for tensor in {each.data_ptr(): each for each in found if each.numel()}.values():
        yield tensor.view(-1).view(torch.uint8)


class SleepingWeights(WorkerHooks):
    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since a reload wakes the runner first, which deletes the weights' file."""

    def sleep(self) -> None:
        """Moves the weights to a file. If any rank cannot, raises OSError and keeps them."""
        tensors = list(_weights(model for model, _ in self.runner.networks()))
        folder, problem = Path(envs.VLLM_CACHE_ROOT, "hw_plugin"), None
        with ExitStack() as on_failure:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (it is closed on waking)
                on_failure.callback(file.raw.close)  # Without the flush, which would fail again.
                file.writelines(tensor.numpy().data for tensor in tensors)
                file.flush()
                os.fsync(file.fileno())  # Only then may Linux drop its pages for another model.
            except OSError as error:
                size = sum(map(len, tensors)) >> 20
                problem = f"Cannot write {size} MiB of weights under {folder}: {error.strerror}."
            # After an error vLLM takes every rank to be awake, so none may give its weights up.
            if problem := first_of_any_rank(problem):
                raise OSError(f"{problem} Set VLLM_CACHE_ROOT to a folder on a disk with room.")
            on_failure.pop_all()
        self._tensors, self._file = tensors, file
        for tensor in tensors:
            pages.discard(tensor)
        pages.give_back_freed()

    def wake(self) -> None:
        self._file.seek(0)
        for tensor in self._tensors:
            pages.spread_again(tensor)
        for tensor in self._tensors:
            self._file.readinto(tensor.numpy().data)
        self._file.close()
        self._tensors = []
