"""Finds the parts of a model that vLLM would compile, which are the only ones safe to replay.

A model's outer `forward` is written to run in Python on every step: it may choose between text and
image, or clear a buffer that the last request filled.
"""

import inspect
from collections.abc import Iterator

from torch import nn
from vllm.compilation.decorators import IGNORE_COMPILE_KEY
from vllm.config import VllmConfig

# vLLM leaves these uncompiled, but they are plain stacks of layers that keep no state.
_TEXT_TOWERS = "CLIPTextTransformer", "SiglipTextTransformer"


def _is_compiled(module: nn.Module, config: VllmConfig) -> bool:
    if type(module).__name__ in _TEXT_TOWERS:
        return True
    if "do_not_compile" not in vars(module) or getattr(module, IGNORE_COMPILE_KEY, False):
        return False
    # With compilation off, the arguments of @support_torch_compile are kept nowhere but in the
    # closure of the __init__ that it installs.
    for cls in type(module).__mro__:
        init = vars(cls).get("__init__")
        options = inspect.getclosurevars(init).nonlocals if inspect.isfunction(init) else {}
        if "enable_if" in options:
            enable_if = options["enable_if"]
            return not options["is_encoder"] and (enable_if is None or enable_if(config))
    return False


def compiled_modules(model: nn.Module, config: VllmConfig) -> list[nn.Module]:
    """Returns the outermost modules with @support_torch_compile, except multimodal encoders."""

    def search(module: nn.Module) -> Iterator[nn.Module]:
        if _is_compiled(module, config):
            yield module
        else:
            for child in module.children():
                yield from search(child)

    return list(dict.fromkeys(search(model)))
