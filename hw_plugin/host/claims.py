"""Memory that the servers on this host have promised to their KV caches, and not yet used.

A cache takes memory only as it fills, so Linux still reports that memory as free. Each worker
therefore announces the size that it will grow to, in the name of an abstract Unix socket. Any user
can list those names, they need no writable folder, and they vanish when their process dies.
"""

import errno
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from hw_plugin import Refusal

_PREFIX = "hw-plugin-kv"
_NAME = re.compile(rf"@{_PREFIX} (\S+) (\d+) (\d+) (\d+) (\d+)$", re.M)
_PATIENCE_SECONDS = 60


def _private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def claim(server: str, size: int) -> socket.socket:
    """Holds `size` more bytes for this process, until the result is closed."""
    held = socket.socket(socket.AF_UNIX)
    numbers = _pid_namespace(), os.getpid(), _private_bytes(psutil.Process()) + size, size
    held.bind(f"\0{_PREFIX} {server} {' '.join(map(str, numbers))}")
    return held


def unused(server: str) -> dict[int, int]:
    """Returns, by pid, the bytes that other servers have reserved and not yet used."""
    found: dict[int, int] = {}
    listed = Path("/proc/net/unix").read_text(errors="replace")
    for owner, *numbers in _NAME.findall(listed):
        namespace, pid, final, size = map(int, numbers)
        # Another container's process cannot be seen from here, and has a limit of its own.
        if owner != server and namespace == _pid_namespace():
            with suppress(psutil.Error):
                left = final - _private_bytes(psutil.Process(pid))
                found[pid] = found.get(pid, 0) + min(max(left, 0), size)
    return found


@contextmanager
def alone() -> Iterator[None]:
    """Holds a host-wide lock, so that starting workers read and add claims one at a time."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        while True:
            try:
                lock.bind(f"\0{_PREFIX}-lock")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            if time.monotonic() > deadline:
                raise Refusal(
                    f"Another process has held the socket @{_PREFIX}-lock for "
                    f"{_PATIENCE_SECONDS} seconds. `ss -xap` shows which. End it, and start again."
                )
            time.sleep(0.01)
        yield
