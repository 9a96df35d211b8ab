"""Refuses a request body that would be costly to parse, or that no later stage could encode."""

import json
import os
import re
from contextlib import aclosing, suppress

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hw_plugin.features.input_checks.body_budget import BadBody, Body, Budget

MAX_BODY_BYTES = 256 << 20
MAX_UPLOAD_MIB, _UPLOAD_SETTING = 2048, "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB"
_FORM_BYTES = 1 << 16  # For the fields that come with an upload.
# Parsed, a JSON value takes up to 80 bytes however short it is written.
MAX_VALUES = 1 << 21
# Every text is tokenized whole before it is truncated.
MAX_TEXT_CHARACTERS = 1 << 25
_TEXTS = {"prompt", "input", "texts", "query", "queries", "documents"} | {
    f"{name}_{n}" for name in ("text", "data") for n in (1, 2)
}

_WHOLE_ESCAPES = re.compile(r"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def check_values(body: bytes) -> None:
    """Refuses a body with too many commas and brackets, counting those inside strings too."""
    if len(body) > MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise BadBody(413, f"The body has over {MAX_VALUES} commas and brackets. Send it in parts.")


def check_text(body: bytes) -> None:
    """Refuses invalid Unicode and lone surrogates, which Python can parse but never encode."""
    try:
        text = body.decode(json.detect_encoding(body))
    except UnicodeDecodeError as error:
        raise BadBody(400, f"The body is not valid Unicode: {error}.") from None
    if _SURROGATE.search(text) and _SURROGATE.search(_WHOLE_ESCAPES.sub("", text)):
        raise BadBody(400, "The body has a lone surrogate, from \\ud800 to \\udfff, in a string.")


def check_total_text(body: bytes) -> None:
    """Refuses a body whose lists of texts are too long in total. Media does not count."""
    characters, fields = 0, {}
    if len(body) > MAX_TEXT_CHARACTERS:
        with suppress(msgspec.DecodeError, RecursionError):
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    for name in _TEXTS & fields.keys():
        with suppress(msgspec.DecodeError):
            characters += sum(map(len, msgspec.json.decode(fields[name], type=list[str])))
    if characters > MAX_TEXT_CHARACTERS:
        raise BadBody(413, f"The texts have over {MAX_TEXT_CHARACTERS} characters. Send fewer.")


def _limit_upload(headers: dict[bytes, bytes], receive: Receive) -> Receive:
    most, received = int(os.environ.get(_UPLOAD_SETTING, MAX_UPLOAD_MIB)), 0
    message = f"The upload is over {most} MiB. Compress or split it, or raise {_UPLOAD_SETTING}."
    limit = (most << 20) + _FORM_BYTES
    if int(headers.get(b"content-length", 0)) > limit:
        raise BadBody(413, message)

    async def counting() -> Message:
        nonlocal received
        received += len((part := await receive()).get("body", b""))
        if received > limit:
            raise HTTPException(413, message)  # FastAPI would hide any other error's message.
        return part

    return counting


class BodyLimitsMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._budget = app, Budget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, body = dict(scope["headers"]), Body(self._budget)
        try:
            # An upload is spooled to disk, and not parsed.
            if headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
                return await self._app(scope, _limit_upload(headers, receive), send)
            size = int(headers.get(b"content-length", 0))
            try:
                async with aclosing(Request(scope, receive).stream()) as parts:
                    await body.read(parts.__anext__, size, MAX_BODY_BYTES)
            except ClientDisconnect:
                return
            for check in (check_values, check_total_text, check_text):
                check(body.data)
            await self._pass_on(body, scope, receive, send)
        except BadBody as error:
            fault = {"message": str(error), "type": "BadRequestError", "param": None}
            reply = JSONResponse({"error": fault | {"code": error.status}}, error.status)
            await reply(scope, receive, send)
        finally:
            body.release()

    async def _pass_on(self, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        held, started = [{"type": "http.request", "body": body.data}], False

        async def replay() -> Message:
            return held.pop() if held else await receive()

        async def watch(message: Message) -> None:
            nonlocal started
            started = True
            body.release()  # Or a client that stops reading would keep its share.
            await send(message)

        try:
            await self._app(scope, replay, watch)
        except AttributeError as error:
            # Some of vLLM's validators call .get on a value before its type has been checked.
            is_null = body.data.strip() == b"null"
            misplaced = type(error.obj) in (list, str, int, float, bool) or is_null
            if started or error.name != "get" or not misplaced:
                raise
            kind = type(error.obj).__name__
            raise BadBody(400, f"The body has a {kind} where an object must be.") from error
