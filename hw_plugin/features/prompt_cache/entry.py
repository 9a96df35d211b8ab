"""One file of the prompt cache: a header, and one block of each layer of a group."""

import errno
import fcntl
import functools
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128

_MAGIC = b"hw-prompt-cache2"
# The content starts on a sector, so that a disk can send it straight to the KV cache.
HEADER_BYTES = 4096


def _header(path: Path, parts: Sequence[memoryview]) -> bytes:
    """Returns an entry's header. Its digest covers the name too, so a renamed file is refused."""
    digest = xxh3_128(f"{path.parent.name}/{path.name}".encode())
    for part in parts:
        digest.update(part)
    return (_MAGIC + digest.digest()).ljust(HEADER_BYTES, b"\0")


@functools.cache
def _own_user(root: Path, device: int) -> int:
    """Returns the owner that our files get in this folder. NFS may give root's to nobody."""
    try:
        with tempfile.TemporaryFile(dir=root) as probe:
            return os.fstat(probe.fileno()).st_uid
    except OSError as error:
        if error.errno != errno.EROFS:
            raise
        return root.stat().st_uid  # Whoever has mounted it read-only vouches for its owner.


def write(descriptor: int, path: Path, content: memoryview) -> None:
    """Writes a header and `content` to `descriptor`. `path` is the file's final name."""
    with open(descriptor, "wb") as file:
        file.write(_header(path, [content]))
        file.write(content)


def _read_content(descriptor: int, parts: Sequence[memoryview]) -> int:
    """Reads what follows the header, past the page cache unless it is there already.

    Filling the page cache and copying from it takes longer than a fast disk's reading.
    """
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    # Some file systems have no such reads, and a recurrent state may not end on a sector.
    with suppress(OSError):
        try:
            os.preadv(descriptor, [bytearray(1)], HEADER_BYTES, os.RWF_NOWAIT)
        except BlockingIOError:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            try:
                return os.preadv(descriptor, parts, HEADER_BYTES)
            finally:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return os.preadv(descriptor, parts, HEADER_BYTES)


def read(path: Path, parts: Sequence[memoryview]) -> None:
    """Fills `parts`, or raises OSError, after which they hold rubbish."""
    size = HEADER_BYTES + sum(map(len, parts))
    with path.open("rb", buffering=0) as file:
        found = os.fstat(file.fileno())
        # Whoever writes an entry decides what the model sees.
        if found.st_uid != os.geteuid() and found.st_uid != _own_user(
            path.parents[1], found.st_dev
        ):
            raise OSError("it belongs to another user")
        if found.st_size != size or HEADER_BYTES + _read_content(file.fileno(), parts) != size:
            raise OSError(f"it has {found.st_size} bytes, and should have {size}")
        header = file.read(HEADER_BYTES)
    if header != _header(path, parts):
        raise OSError("its checksum is wrong")
