"""Drops the warnings that are always false here, and that no setting or argument can prevent."""

import functools
import logging

_EXPERTS = "vllm.model_executor.layers.fused_moe"
# By logger, the start of what its module says about GPU tools as it is imported.
_ABOUT_GPU_TOOLS = {
    "torch.utils.cpp_extension": "No CUDA runtime",
    "torch.utils.flop_counter": "triton not found",
    "torch._library.triton": "Triton not available",
    **dict.fromkeys(
        (
            f"{_EXPERTS}.{name}"
            for name in ("config", "oracle.mxfp4", "experts.gpt_oss_triton_kernels_moe")
        ),
        "Failed to import Triton kernels",
    ),
}
_FLOATS = {"torch.float32", "torch.float16", "torch.bfloat16"}


def _is_not_about_gpu_tools(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_ABOUT_GPU_TOOLS[record.name])


def _is_not_about_rounding(record: logging.LogRecord) -> bool:
    """Drops the warning that vLLM logs for each weight that it casts between float types."""
    is_cast = str(record.msg).startswith("Attempted to load weight %s with dtype")
    return not (is_cast and _FLOATS.issuperset(map(str, tuple(record.args or ())[1:])))


def _is_not_about_a_missing_package(record: logging.LogRecord) -> bool:
    """Drops vLLM's warning that calls a module "installed" when its whole package is missing."""
    match record.args:
        case (str(module), ModuleNotFoundError(name=missing)):
            return missing != module.partition(".")[0]
    return True


@functools.cache
def install() -> None:
    for name in _ABOUT_GPU_TOOLS:
        logging.getLogger(name).addFilter(_is_not_about_gpu_tools)
    logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_not_about_rounding)
    logging.getLogger("vllm.utils.import_utils").addFilter(_is_not_about_a_missing_package)
