"""The values of --kv-cache-dtype that give an 8-bit cache.

They all give one format, described in kernels/simd/quantized_kv.h: int8, with a scale for each key
and each value of a head. A CPU converts int8 faster than fp8, and with such scales it is also the
more exact.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

EIGHT_BITS = "int8_per_token_head", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_token_head"
SCALE_BYTES = 2


def has_eight_bits(config: VllmConfig) -> bool:
    return config.cache_config.cache_dtype in EIGHT_BITS
