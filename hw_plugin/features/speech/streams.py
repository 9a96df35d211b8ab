"""Streams a recording's transcript, in vLLM's format."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import Any

from vllm.entrypoints.generate.base.protocol import RequestResponseMetadata
from vllm.entrypoints.serve.engine.protocol import UsageInfo

from hw_plugin.features.speech.events import DONE, line
from hw_plugin.features.speech.listener import Listener
from hw_plugin.features.speech.reader import Reader


async def _pieces(listener: Listener, reader: Reader) -> AsyncGenerator[str, None]:
    """Yields the text of the first track that has speech."""
    latest = ""
    with closing(reader):
        async for chunks in reader.tracks():
            async for chunk in chunks:
                before = latest
                async with aclosing(listener.stream(chunk.samples)) as pieces:
                    async for latest in pieces:
                        yield listener.separator(before, latest) + latest
                        before = ""
            if latest:
                return


async def _lines(
    listener: Listener,
    first: str,
    later: AsyncGenerator[str, None],
    metadata: RequestResponseMetadata,
) -> AsyncGenerator[str, None]:
    serving, request = listener.serving, listener.request
    has_usage = request.stream_include_usage or serving.enable_force_include_usage
    common = {
        "id": metadata.request_id,
        "object": "translation.chunk"
        if serving.task_type == "translate"
        else "transcription.chunk",
        "created": int(time.time()),
        "model": request.model or serving.models.model_name(),
    }

    def usage() -> dict[str, Any]:
        read, written = listener.prompt_tokens, listener.completion_tokens
        metadata.final_usage_info = UsageInfo(
            prompt_tokens=read, completion_tokens=written, total_tokens=read + written
        )
        return {"usage": metadata.final_usage_info.model_dump(exclude_unset=True)}

    def delta(text: str, **ending: str | None) -> str:
        so_far = usage() if has_usage and request.stream_continuous_usage_stats else {}
        return line(common | {"choices": [{"delta": {"content": text}, **ending}]} | so_far)

    try:
        async with aclosing(later):
            if first:
                yield delta(first)
            async for piece in later:
                yield delta(piece)
        yield delta(
            "", finish_reason="length" if listener.is_cut_short else "stop", stop_reason=None
        )
        totals = usage()
        if has_usage:
            yield line(common | {"choices": []} | totals)
    except Exception as error:  # The status has been sent, so the error is an event.
        yield f"data: {serving.create_streaming_error_response(error)}\n\n"
    yield DONE


async def begin(
    listener: Listener, reader: Reader, metadata: RequestResponseMetadata
) -> AsyncGenerator[str, None]:
    """Returns the stream once it has its first text, so that a bad file gets an error's status."""
    pieces = _pieces(listener, reader)
    return _lines(listener, await anext(pieces, ""), pieces, metadata)
