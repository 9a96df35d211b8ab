"""One stream of events for a recording, from vLLM's stream for each chunk."""

from __future__ import annotations

import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from vllm.utils import random_uuid

from hw_plugin.api.speech.chunks import Chunk
from hw_plugin.api.speech.listener import Listener
from hw_plugin.api.speech.no_speech import without_notes

_DONE = "data: [DONE]\n\n"
_UNCLOSED_NOTE = re.compile(r"[\[(*][\w ]{0,20}$")

Event = dict[str, Any]


def _line(event: Event) -> str:
    return f"data: {json.dumps(event, ensure_ascii=False)}\n\n"


async def _events(lines: AsyncGenerator[str, None]) -> AsyncIterator[Event]:
    """A chunk's events. Text is held back while it may be a note of silence."""
    held = ""
    async with aclosing(lines):
        async for line in lines:
            if line == _DONE:
                return
            event = json.loads(line.removeprefix("data: "))
            for choice in event.get("choices", ()):
                held = without_notes(held + choice["delta"]["content"])
                if _UNCLOSED_NOTE.search(held) and not choice.get("finish_reason"):
                    break
                choice["delta"]["content"], held = held, ""
            else:
                yield event


class _Stream:
    def __init__(self, listener: Listener) -> None:
        self._listener, serving = listener, listener.serving
        self._common = {
            "id": f"{serving.task_type}-{random_uuid()}",
            "object": "translation.chunk"
            if serving.task_type == "translate"
            else "transcription.chunk",
            "created": int(time.time()),
            "model": listener.request.model or serving.models.model_name(),
        }
        self._usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
        self._has_text = False

    async def _of_chunk(self, lines: AsyncGenerator[str, None]) -> AsyncIterator[str]:
        earlier, separator = self._usage.copy(), self._listener.separator * self._has_text
        async for event in _events(lines):
            if usage := event.get("usage"):
                event["usage"] = {name: count + usage[name] for name, count in earlier.items()}
                self._usage = event["usage"]
            for choice in event.get("choices", ()):
                if text := choice["delta"]["content"]:
                    choice["delta"]["content"] = separator + text
                    separator, self._has_text = "", True
                    self._listener.keep_language()
            if "error" in event:
                yield _line(event)
            elif event["choices"]:
                yield _line(event | self._common)

    async def lines(self, first: Any, later: AsyncIterator[Chunk]) -> AsyncGenerator[str, None]:
        """`first` is vLLM's stream for the first chunk, if there is one."""
        listener, stream = self._listener, first
        try:
            if not first:
                nothing = {"delta": {"content": ""}, "finish_reason": "stop"}
                yield _line(self._common | {"choices": [nothing]})
            while stream:
                async for line in self._of_chunk(stream):
                    yield line
                stream = await _next_stream(listener, later)
            if listener.request.stream_include_usage or listener.serving.enable_force_include_usage:
                yield _line(self._common | {"choices": [], "usage": self._usage})
        except Exception as error:  # The status has been sent, so the error is an event.
            yield f"data: {listener.serving.create_streaming_error_response(error)}\n\n"
        yield _DONE


async def _next_stream(listener: Listener, chunks: AsyncIterator[Chunk]) -> object:
    chunk = await anext(chunks, None)
    return chunk and await listener.transcribe(chunk.samples)


async def begin(listener: Listener, chunks: AsyncIterator[Chunk]) -> object:
    """The first chunk is handed to vLLM now, so that a bad request gets an error's status."""
    return _Stream(listener).lines(await _next_stream(listener, chunks), chunks)
