"""Unix sockets that leave nothing behind, and that a cleaner of old files cannot take away."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def private_folder() -> Iterator[Path]:
    """Makes a folder that only this user can enter, and removes whatever is left of it."""
    parent = os.environ.get("VLLM_RPC_BASE_PATH")
    folder = tempfile.mkdtemp(prefix="hw-plugin-", dir=parent)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def pinned(path: Path | str) -> Iterator[str]:
    """Gives a second path to a file, which outlives its name and is short enough for a socket."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)
