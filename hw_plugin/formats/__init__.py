"""Reads the files that models come in, and presents each matrix as a LazyWeight."""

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
