"""Slow paths in use: logged once, and left where `hw-plugin doctor` finds them."""

import atexit
import os
from collections import defaultdict
from pathlib import Path

import psutil

from hw_plugin import logger


def _folder() -> Path:
    from vllm import envs

    return Path(envs.VLLM_CACHE_ROOT) / "hw_plugin" / "slow_paths" / os.uname().nodename


def _file(pid: int) -> Path:
    # The start time tells a process from an earlier one with the same id.
    return _folder() / f"{pid}-{psutil.Process(pid).create_time():.0f}"


# By process id, since a forked process is on none of its parent's.
_noted: defaultdict[int, set[str]] = defaultdict(set)


def of_this_process() -> set[str]:
    return _noted[os.getpid()]


def note(message: str) -> None:
    if message in of_this_process():
        return
    of_this_process().add(message)
    logger.warning("Slow path: %s", message)
    try:
        path = _file(os.getpid())
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            atexit.register(path.unlink, missing_ok=True)
            of_running_engines()  # For its sweep: a killed process removes nothing at exit.
        with path.open("a") as file:
            print(" ".join(message.split()), file=file)
    except OSError as error:
        logger.warning("`hw-plugin doctor` will not show this slow path: %s", error)


def of_running_engines() -> dict[int, list[str]]:
    """Returns the slow paths of each live process, by id, and deletes dead processes' files."""
    found = {}
    for path in sorted(_folder().glob("[0-9]*-*")):
        pid = int(path.name.partition("-")[0])
        try:
            if path == _file(pid):
                found[pid] = path.read_text().splitlines()
                continue
        except (psutil.NoSuchProcess, FileNotFoundError):
            pass
        path.unlink(missing_ok=True)
    return found
