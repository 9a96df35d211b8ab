"""HwStoreConnector's `ec_connector_extra_config`."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from hw_plugin import Refusal
from hw_plugin.config import settings

CONNECTOR = "HwStoreConnector"


class Options(NamedTuple):
    path: Path
    max_bytes: int


def _bad(problem: str) -> Refusal:
    return Refusal(f"{CONNECTOR}'s ec_connector_extra_config {problem}.")


def parse(given: dict[str, Any]) -> Options:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    for name in given.keys() - Options._fields:
        meant = settings.nearest(name.lower(), Options._fields)
        raise _bad(f"takes `path` and `max_bytes`, not {name!r}. Use {meant!r}, or drop it")
    path, size = given.get("path"), given.get("max_bytes", "10 GiB")
    if not (isinstance(path, str) and path.strip()):
        raise _bad("needs `path`. Name a folder that the instances share")
    try:
        max_bytes = TypeAdapter(ByteSize).validate_python(str(size).strip())
    except ValidationError:
        max_bytes = ByteSize(0)
    if max_bytes <= 0:
        raise _bad(f'has max_bytes={size!r}. Give a size above 0, such as 1000000 or "10 GiB"')
    return Options(Path(os.path.expanduser(path.strip())).absolute(), int(max_bytes))
