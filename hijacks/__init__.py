"""Where the plugin cuts into vLLM. Each module here declares one hijack, named `hijack`."""

import functools
import importlib
import pkgutil

from hijacks.registry import Hijack, HijackError, Registry, State
from hw_plugin import activation

__all__ = ["Hijack", "HijackError", "Registry", "State", "declared", "install"]


@functools.cache
def declared() -> Registry:
    """All of the plugin's hijacks. Declaring them imports nothing from vLLM."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
    return Registry(importlib.import_module(f"{__name__}.{name}").hijack for name in names)


def install() -> None:
    """The vllm.general_plugins entry point, which vLLM calls in each of its processes."""
    if activation.decide().active:
        declared().install()
