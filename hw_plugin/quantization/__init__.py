"""Weights of 8 and 4 bits. kernels/simd/formats/integers.h describes how they are stored."""

# Our own methods, with their bits.
ONLINE = {"hw_int8": 8, "hw_int4": 4}
# vLLM's names for the formats of published checkpoints.
GPTQ = ("auto_gptq", "gptq", "gptq_marlin")
AWQ = ("auto_awq", "awq", "awq_marlin")
COMPRESSED_TENSORS = "compressed-tensors"
