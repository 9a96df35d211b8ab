"""Chooses which bfloat16 weights are held in 12 bits. That changes no result, only the speed.

kernels/simd/formats/compressed.h describes the format.
"""

import torch
from torch import Tensor

from hw_plugin.config import settings
from hw_plugin.native import formats, isas, library
from hw_plugin.native.formats import Format

# Of the plain size. The weights take 0.75, and every panel's header is as long as the longest.
_LARGEST_SIZE = 0.78


def is_wanted(decodes: bool = True) -> bool:
    """Tells whether to hold weights in 12 bits. It pays only in decoding, which is memory-bound."""
    mode = settings.pack_bf16()
    # The portable kernels have no byte shuffle, and no Arm processor has been measured.
    pays = decodes and isas.restores_12_bits_quickly(library.chosen_isa())
    return mode == "on" or (mode == "auto" and pays)


def fitted_format(weights: Tensor) -> Format:
    """Returns the 12-bit format, with room for all the exceptions of each matrix in `weights`."""
    format = formats.named("compressed_bfloat16")
    matrices = weights.unsqueeze(0) if weights.dim() == 2 else weights
    steps = torch.empty(len(matrices), format.spec(*matrices.shape[1:])[0][0], dtype=torch.int64)
    for matrix, out in zip(matrices, steps, strict=True):
        library.call("header_steps", out, format.tag, matrix.contiguous())
    return format._replace(header_steps=int(steps.max()))


def smallest_format(weights: Tensor, plain: Format) -> Format:
    """Returns the compressed format if the weights suit it, or else `plain`."""
    inputs = weights.shape[-1]
    if plain.name != "bfloat16" or inputs % formats.named("compressed_bfloat16").step_inputs:
        return plain
    format = fitted_format(weights)
    is_smaller = format.panel_bytes(inputs) <= _LARGEST_SIZE * plain.panel_bytes(inputs)
    return format if is_smaller else plain
