"""Decodes and cuts a recording off the event loop, in steps too short to hold anyone up."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Executor, Future
from typing import Any, BinaryIO, TypeVar

from vllm.exceptions import VLLMValidationError

from hw_plugin.features.speech import decoding
from hw_plugin.features.speech.chunks import Chunk, Chunker

_Result = TypeVar("_Result")


class Reader:
    def __init__(self, file: BinaryIO, rate: int, chunk_seconds: float, threads: Executor) -> None:
        self._file, self._rate, self._chunk_seconds = file, rate, chunk_seconds
        self._threads = threads
        self._step: Future[Any] | None = None
        self.seconds = 0.0  # Of the longest track that has been read.

    async def _run(self, step: Callable[[], _Result]) -> _Result:
        self._step = self._threads.submit(step)
        return await asyncio.wrap_future(self._step)

    async def _chunks(self, track: int) -> AsyncGenerator[Chunk, None]:
        blocks = decoding.samples(self._file, self._rate, track)
        chunker = Chunker(blocks, self._rate, self._chunk_seconds)
        while not chunker.is_done:
            # Between two steps, other requests get the threads and this one can be cancelled.
            if chunk := await self._run(chunker.step):
                yield chunk
        self.seconds = max(self.seconds, chunker.seconds)

    async def tracks(self) -> AsyncGenerator[AsyncGenerator[Chunk, None], None]:
        """Yields the chunks of each audio track in turn."""
        for track in await self._run(lambda: decoding.tracks(self._file)):
            yield self._chunks(track)
        if not self.seconds:
            raise VLLMValidationError(
                "The file has no audio that can be decoded.", parameter="file"
            )

    def close(self) -> None:
        """Closes the file, as soon as no thread is reading it."""
        if self._step:
            self._step.add_done_callback(lambda _: self._file.close())
        else:
            self._file.close()
