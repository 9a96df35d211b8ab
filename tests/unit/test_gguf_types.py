"""Which format a type of GGUF's is held in."""

import gguf
import numpy as np
import pytest
import torch

from hw_plugin.config import slow_paths
from hw_plugin.formats.gguf import blocks, codebooks
from hw_plugin.host import Host

TYPES = gguf.GGMLQuantizationType


def described(kind, weights):
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return gguf.ReaderTensor(
        "", kind, np.array([weights]), weights, weights // block * size, 0, None, None
    )


@pytest.fixture
def notes(monkeypatch):
    monkeypatch.setattr(slow_paths, "note", (found := []).append)
    codebooks._expanding_pays.cache_clear()
    yield found
    codebooks._expanding_pays.cache_clear()


@pytest.mark.parametrize(
    ("kind", "share", "threads", "mode", "expands", "is_slow"),
    [
        (TYPES.IQ2_XXS, 0.01, 8, "", True, False),
        (TYPES.IQ2_XXS, 0.4, 8, "", False, True),  # It would fit if it did not grow.
        (TYPES.IQ2_XXS, 0.01, 9, "", False, False),
        (TYPES.IQ2_XXS, 0.4, 64, " On", True, False),
        (TYPES.IQ2_XXS, 0.01, 2, "off", False, False),
        (TYPES.Q4_K, 0.9, 2, "", False, False),
    ],
)
def test_weights_are_expanded_on_few_cores_where_memory_allows(
    monkeypatch, notes, kind, share, threads, mode, expands, is_slow
):
    monkeypatch.setenv("HW_PLUGIN_THREADS", str(threads))
    monkeypatch.setenv("HW_PLUGIN_EXPAND_IQ", mode)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    tensor = described(kind, int(share * Host().memory().free / size) * block)
    assert (codebooks.should_expand([tensor]), bool(notes)) == (expands, is_slow)


def test_a_type_with_no_format_is_restored_to_8_bits(notes):
    stored = torch.randint(64, (3, 4 * gguf.GGML_QUANT_SIZES[TYPES.NVFP4][1]), dtype=torch.uint8)
    values = torch.from_numpy(gguf.dequantize(stored.numpy(), TYPES.NVFP4))
    found = blocks.source_of(TYPES.NVFP4, stored, True).floats(torch.arange(3), torch.arange(256))
    torch.testing.assert_close(found, values, rtol=0, atol=values.abs().max() / 127)
    assert "NVFP4 is restored to 8 bits" in notes[0]
