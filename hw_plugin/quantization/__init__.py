"""Quantized weights: GGUF files, published checkpoints, and floats that we round as they load.

vLLM builds every model as if it were unquantized, and its own code shards and fuses the weights:
1. A format's module presents each stored matrix as a Source (sources.py) behind a LazyWeight
   (lazy.py), which has the shape of the floats and holds no values.
2. The model slices it and copies it into a parameter. copies.py notes which rows go where.
3. assembly.py packs those rows in the format that they came in, or rounds them (online.py).
loader.py puts these steps around whichever of vLLM's loaders is in use.
"""

# Our own methods, with the bits of most of their weights.
ONLINE = {"hw_int8": 8, "hw_int4": 4}
# What a GGUF file's configuration calls its method. `gguf` is vllm-gguf-plugin's name.
GGUF = "hw_gguf"
# vLLM's names for the formats of published checkpoints. The first of each is the usual one.
GPTQ = ("auto_gptq", "gptq", "gptq_marlin")
AWQ = ("auto_awq", "awq", "awq_marlin")
AUTO_ROUND = ("inc", "auto-round", "auto_round")
COMPRESSED_TENSORS = "compressed-tensors"
FP8 = ("fp8", "fbgemm_fp8")
MXFP4 = ("gpt_oss_mxfp4", "mxfp4")
MODELOPT = ("modelopt", "modelopt_fp4", "modelopt_mixed")
