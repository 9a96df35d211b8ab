"""Takes a null in a request's body for a field that was left out, as OpenAI's API does."""

import contextlib

from fastapi import Request


async def drop(request: Request) -> None:
    """A FastAPI dependency that deletes the parsed body's null fields before validation."""
    if "json" in request.headers.get("content-type", ""):
        with contextlib.suppress(ValueError):  # FastAPI reports a body that is not JSON.
            if isinstance(body := await request.json(), dict):
                for name in [name for name, value in body.items() if value is None]:
                    del body[name]
