"""Drops two warnings that are always false here, and that no setting or argument can prevent."""

import functools
import logging

_FLOATS = {"torch.float32", "torch.float16", "torch.bfloat16"}


def _is_not_about_cuda(record: logging.LogRecord) -> bool:
    """vLLM imports a module of torch's that warns wherever nvcc is installed with no GPU."""
    return "No CUDA runtime" not in str(record.msg)


def _is_not_about_rounding(record: logging.LogRecord) -> bool:
    """A checkpoint in wider floats than --dtype gets a line for each of its weights."""
    is_cast = str(record.msg).startswith("Attempted to load weight %s with dtype")
    return not (is_cast and _FLOATS.issuperset(map(str, tuple(record.args or ())[1:])))


@functools.cache
def install() -> None:
    logging.getLogger("torch.utils.cpp_extension").addFilter(_is_not_about_cuda)
    logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_not_about_rounding)
