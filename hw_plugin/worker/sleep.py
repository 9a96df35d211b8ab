"""Sleep mode: gives a worker's memory back to the host, and takes it again at the same addresses.

The graphs hold those addresses, so they stay valid. The weights wait in a file that has no name,
which no crash can leave behind, and come back without being loaded or packed again.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, nn
from vllm import envs

from hw_plugin.layers.linear import PackedWeight
from hw_plugin.native import pages
from hw_plugin.parallel.consensus import first_of_any_rank


def _tensors(weight: Tensor) -> list[Tensor]:
    if isinstance(weight, PackedWeight):
        return [part.packed.data for part in weight.parts]
    return [weight.data] if weight.is_cpu and weight.is_contiguous() else []


def _weights(models: Iterable[nn.Module]) -> Iterator[Tensor]:
    """As bytes. Tied weights come once."""
    found = (each for model in models for weight in model.parameters() for each in _tensors(weight))
    for tensor in {each.data_ptr(): each for each in found if each.numel()}.values():
        yield tensor.view(-1).view(torch.uint8)


class SleepingWeights:
    def __init__(self, models: Iterable[nn.Module]) -> None:
        """Raises OSError, with the weights still in place, if any rank cannot write its own."""
        self._tensors = list(_weights(models))
        size = sum(map(len, self._tensors))
        folder = Path(envs.VLLM_CACHE_ROOT, "hw_plugin")
        problem = None
        try:
            self._file = self._write(folder)
        except OSError as error:
            problem = f"Cannot write {size >> 20} MiB of weights under {folder}: {error.strerror}."
        # After an error vLLM takes every rank to be awake, so none may have given its weights up.
        if problem := first_of_any_rank(problem):
            raise OSError(f"{problem} Set VLLM_CACHE_ROOT to a folder on a disk with room.")
        for tensor in self._tensors:
            pages.discard(tensor)

    def _write(self, folder: Path) -> IO[bytes]:
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (it is closed on waking)
        file.writelines(tensor.numpy().data for tensor in self._tensors)
        file.flush()
        os.fsync(file.fileno())  # Only then may Linux drop the file's pages for another model.
        return file

    def wake(self) -> None:
        self._file.seek(0)
        for tensor in self._tensors:
            pages.spread_again(tensor)
        for tensor in self._tensors:
            self._file.readinto(tensor.numpy().data)  # type: ignore[attr-defined]
        self._file.close()
