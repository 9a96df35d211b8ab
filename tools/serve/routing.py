"""Reads from a request which model it is for, and whether it streams."""

import asyncio
import codecs
import io
from typing import Any
from urllib.parse import parse_qsl

import msgspec
import python_multipart
from aiohttp import web

from .. import gateway


class _Fields(msgspec.Struct):
    model: str | None = None
    stream: Any = None


def _of_upload(kind: str, body: bytes) -> dict[str, Any]:
    found = {}

    def note(field: Any) -> None:
        if field.field_name in (b"model", b"stream"):
            found[field.field_name.decode()] = (field.value or b"").decode(errors="replace")

    headers = {"Content-Type": kind.encode(errors="replace")}
    python_multipart.parse_form(headers, io.BytesIO(body), note, lambda file: None)
    return found


async def wish_of(request: web.Request) -> tuple[str | None, bool]:
    """Returns the request's model and whether it streams. Raises ValueError for a bad body."""
    body = gateway.body_of(request).removeprefix(codecs.BOM_UTF8)
    if gateway.is_upload(request):
        fields = await asyncio.to_thread(_of_upload, request.headers["Content-Type"], body)
    elif "urlencoded" in request.content_type and not body.lstrip().startswith(b"{"):
        fields = dict(parse_qsl(body.decode(), max_num_fields=1000))
    elif body.lstrip().startswith(b"{"):
        try:
            fields = msgspec.structs.asdict(msgspec.json.decode(body, type=_Fields))
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(error) from error
    else:
        fields = {}
    streams = str(fields.get("stream")).lower() in ("true", "1")
    return fields.get("model") or request.query.get("model"), streams
