"""Reads a reply as fast as its server writes it, so that a slow client holds up no model."""

import asyncio
import tempfile
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from typing import IO

_IN_MEMORY, _PIECE = 1 << 20, 1 << 16


class _Backlog:
    def __init__(self, chunks: AsyncIterable[bytes], file: IO[bytes]) -> None:
        self._file, self._start, self._end = file, 0, 0
        self._changed = asyncio.Event()
        self.filling = asyncio.create_task(self._fill(chunks))

    async def _fill(self, chunks: AsyncIterable[bytes]) -> Exception | None:
        """Buffers the chunks, and returns any error, to be raised after they have been read."""
        try:
            async for chunk in chunks:
                self._file.seek(self._end)
                self._end += self._file.write(chunk)
                self._changed.set()
        except Exception as error:
            return error
        finally:
            self._changed.set()
        return None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._end or not self.filling.done():
            if self._start < self._end:
                self._file.seek(self._start)
                piece = self._file.read(min(_PIECE, self._end - self._start))
                self._start += len(piece)
                if self._start == self._end:  # The client has caught up, so the space is reused.
                    self._start = self._end = 0
                yield piece
            else:
                self._changed.clear()
                await self._changed.wait()
        if error := self.filling.result():
            raise error


@asynccontextmanager
async def read_ahead(chunks: AsyncIterable[bytes]) -> AsyncIterator[AsyncIterable[bytes]]:
    """Reads `chunks` eagerly into a temporary file, and yields an iterable of those bytes."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY) as file:
        backlog = _Backlog(chunks, file)
        try:
            yield backlog
        finally:
            backlog.filling.cancel()
