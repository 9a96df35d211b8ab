"""A batch's results, in a form that is quick to pickle."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Results(NamedTuple):
    values: bytearray  # Each text's in turn.
    dtype: torch.dtype
    shapes: list[tuple[int, ...]]
    weight_version: str

    @classmethod
    def of(cls, outputs: Tensor | list[Tensor], weight_version: str) -> Results:
        """Packs a batch's outputs. Raises ValueError if any value is NaN or infinite."""
        if isinstance(outputs, Tensor):
            flat, shapes = outputs.flatten(), [tuple(outputs.shape[1:])] * len(outputs)
        else:
            flat, shapes = torch.cat([x.flatten() for x in outputs]), [(*x.shape,) for x in outputs]
        if not np.isfinite(flat.float().numpy()).all():
            raise ValueError("A result is not finite.")
        values = bytearray(flat.contiguous().view(torch.uint8).numpy().data)
        return cls(values, flat.dtype, shapes, weight_version)

    def tensors(self) -> list[Tensor]:
        found, offset = [], 0
        for shape in self.shapes:
            size = math.prod(shape) * self.dtype.itemsize
            # A copy, so that one result which is kept does not hold on to its whole batch.
            flat = torch.frombuffer(self.values[offset : offset + size], dtype=self.dtype)
            found.append(flat.view(shape))
            offset += size
        return found
