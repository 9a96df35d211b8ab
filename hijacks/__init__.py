"""Where the plugin cuts into vLLM. Each public module here declares one hijack, named `hijack`."""

import functools
import importlib
import os
import pkgutil
from typing import Any

from hijacks.registry import Hijack, HijackError, Registry, State
from hw_plugin.config import activation, features
from hw_plugin.worker import extensions

__all__ = [
    "Hijack",
    "HijackError",
    "Registry",
    "State",
    "declared",
    "install",
    "of_other_packages",
    "report",
]


@functools.cache
def declared() -> Registry:
    """All of the plugin's hijacks. Declaring them imports nothing from vLLM."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
    names = [name for name in names if not name.startswith("_")]
    return Registry(importlib.import_module(f"{__name__}.{name}").hijack for name in names)


def install() -> None:
    """The vllm.general_plugins entry point, which vLLM calls in each of its processes."""
    if activation.decide().active:
        extensions.register()
        # Drift in a hijack stops only a configuration that needs it, which asks through this table.
        declared().install(raises=False)
        features.hijack_checks.update({hijack.name: hijack.drift for hijack in declared()})


def of_other_packages() -> list[Hijack]:
    """Those that other plugins have declared with this registry, so far, in this process."""
    return sorted({*Hijack.everywhere} - {*declared()}, key=lambda hijack: hijack.toggle)


def report(process: str) -> dict[str, Any]:
    """Every hijack's state in this process."""
    states = [hijack.describe() for hijack in (*declared(), *of_other_packages())]
    return {"process": process, "pid": os.getpid(), "hijacks": states}
