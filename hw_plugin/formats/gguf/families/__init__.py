"""One module for each family of models. Each has a `TITLE`, and its `ARCHITECTURES` by name.

Where a file does not say something, they assume what llama.cpp does.
"""

import functools
import importlib
import pkgutil
from types import ModuleType

from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File, refuse_file


def _modules() -> list[ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


@functools.cache
def architectures() -> dict[str, Architecture]:
    return {name: each for module in _modules() for name, each in module.ARCHITECTURES.items()}


def of(file: File) -> Architecture:
    if file.architecture == "clip":
        remedy = "Serve the model's file that is beside it"
        refuse_file(file.path, "it is only a vision tower", remedy)
    if file.architecture not in (known := architectures()):
        cause = f"its architecture, {file.architecture}, is not one of {', '.join(sorted(known))}"
        refuse_file(file.path, cause, "Use the original checkpoint")
    return known[file.architecture]


def markdown() -> str:
    """Returns the table of architectures in docs/gguf.md."""
    rows = ["| Family | `general.architecture` | With images |", "|---|---|---|"]
    for module in _modules():
        names = {f"`{name}`": each.tower for name, each in module.ARCHITECTURES.items()}
        with_images = ", ".join(filter(names.get, names))
        rows.append(f"| {module.TITLE} | {', '.join(names)} | {with_images} |")
    return "\n".join(rows)
