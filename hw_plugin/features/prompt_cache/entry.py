"""One file of the prompt cache: a header, and one block of each layer of a group."""

import errno
import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from xxhash import xxh3_128

_MAGIC = b"hw-prompt-cache1"
HEADER_BYTES = len(_MAGIC) + 16


def _header(path: Path, parts: Sequence[memoryview]) -> bytes:
    """Returns an entry's header. Its digest covers the name too, so a renamed file is refused."""
    digest = xxh3_128(f"{path.parent.name}/{path.name}".encode())
    for part in parts:
        digest.update(part)
    return _MAGIC + digest.digest()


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


def read(path: Path, parts: Sequence[memoryview]) -> None:
    """Fills `parts`, or raises OSError, after which they hold rubbish."""
    size, header = HEADER_BYTES + sum(map(len, parts)), bytearray(HEADER_BYTES)
    with path.open("rb", buffering=0) as file:
        found = os.fstat(file.fileno())
        # Whoever writes an entry decides what the model sees.
        if found.st_uid != os.geteuid() and found.st_uid != _own_user(
            path.parents[1], found.st_dev
        ):
            raise OSError("it belongs to another user")
        if found.st_size != size or os.readv(file.fileno(), [header, *parts]) != size:
            raise OSError(f"it has {found.st_size} bytes, and should have {size}")
    if header != _header(path, parts):
        raise OSError("its checksum is wrong")
