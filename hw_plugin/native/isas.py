"""What the instruction sets of kernels/isas.def are good at, where a default depends on it."""

import functools

from hw_plugin.host import Host

# These multiply bfloat16 at least twice as fast as the other float types.
FAST_BFLOAT16 = ("avx512_bf16", "amx", "neon_bf16")
# These multiply integers on matrix instructions, which paired_int8 does not use.
INTEGER_MATRICES = ("amx", "neon_i8mm", "neon_bf16")


@functools.cache
def restores_12_bits_quickly(isa: str) -> bool:
    """Whether a core restores 12-bit weights faster than it could read them in 16 bits."""
    return isa.startswith(("avx", "amx")) and not Host().is_first_zen()
