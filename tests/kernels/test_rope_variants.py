"""vLLM's MRoPE and LongRoPE layers, run on our kernels, against their definitions in float64."""

from types import SimpleNamespace

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope

from hw_plugin.graph.eager import Lowered
from hw_plugin.layers import rotary

SIZE, BASE = 16, 10000.0
FREQUENCIES = BASE ** -(torch.arange(0, SIZE, 2).double() / SIZE)


def check(layer, positions, angles, scale=1.0):
    query, key = torch.randn(len(angles), 3 * SIZE), torch.randn(len(angles), SIZE)
    with torch.inference_mode(), Lowered():
        found = layer(positions, query.clone(), key.clone())
    cos, sin = scale * angles.cos()[:, None], scale * angles.sin()[:, None]
    for ours, given in zip(found, (query, key), strict=True):
        a, b = given.double().unflatten(1, (-1, SIZE)).chunk(2, -1)
        expected = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(1)
        torch.testing.assert_close(ours.double(), expected, rtol=0, atol=1e-4)


def test_mrope_turns_each_section_by_its_own_axis(rng):
    rotary.register()
    positions = torch.randint(60, (3, 11))
    for interleaved, axes in (
        (False, [0] * 4 + [1] * 2 + [2] * 2),
        (True, [0, 1, 2, 0, 1, 2, 0, 0]),
    ):
        options = {"rope_theta": BASE, "mrope_section": [4, 2, 2], "mrope_interleaved": interleaved}
        with set_current_vllm_config(VllmConfig()):
            layer = get_rope(SIZE, 64, rope_parameters=options, dtype=torch.float32)
        check(layer, positions, positions[axes].T * FREQUENCIES)


def test_longrope_takes_the_long_factors_only_past_the_trained_length(rng):
    for length in (32, 128):
        short, long = (1 + torch.rand(SIZE // 2).double() * n for n in (0.2, 4))
        options = {
            "rope_type": "longrope",
            "rope_theta": BASE,
            "original_max_position_embeddings": 32,
            "short_factor": short.tolist(),
            "long_factor": long.tolist(),
        }
        config = VllmConfig()
        with set_current_vllm_config(config):
            config.model_config = SimpleNamespace(max_model_len=length)
            layer = get_rope(SIZE, 128, rope_parameters=options, dtype=torch.float32)
            config.model_config = None
        positions = torch.randint(length, (11,))
        angles = positions[:, None] * FREQUENCIES / (long if length > 32 else short)
        check(layer, positions, angles, scale=(1 + 2 / 5) ** 0.5)  # 1 + log 4 / log 32
