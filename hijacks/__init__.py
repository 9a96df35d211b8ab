"""Where the plugin cuts into vLLM. Each module in these folders declares one, named `hijack`."""

import functools
import importlib
import os
import pkgutil
from typing import Any

from hijacks.registry import Hijack, Registry
from hw_plugin.config import features
from hw_plugin.startup import activation, registries

_FOLDERS = ("config", "api", "engine", "executors", "worker", "connectors")


@functools.cache
def declared() -> Registry:
    """Returns all of the plugin's hijacks. Declaring them imports nothing from vLLM."""
    found = (
        importlib.import_module(f"{__name__}.{folder}.{module.name}").hijack
        for folder in _FOLDERS
        for module in pkgutil.iter_modules([f"{__path__[0]}/{folder}"])
    )
    return Registry(sorted(found, key=lambda hijack: hijack.name))


def install() -> None:
    """The vllm.general_plugins entry point, which vLLM calls in each of its processes."""
    if activation.decide().active:
        registries.register()
        # Drift is refused where a configuration is checked, which asks through these tables.
        declared().install(raises=False)
        features.hijack_checks.update({hijack.name: hijack.drift for hijack in declared()})
        features.essential_hijacks.update(each.name for each in declared() if not each.dispensable)


def of_other_packages() -> list[Hijack]:
    """Returns the hijacks that other plugins have declared so far in this process."""
    return sorted({*Hijack.everywhere} - {*declared()}, key=lambda hijack: hijack.toggle)


def report(process: str) -> dict[str, Any]:
    """Returns every hijack's state in this process."""
    states = [hijack.describe() for hijack in (*declared(), *of_other_packages())]
    return {"process": process, "pid": os.getpid(), "hijacks": states}
