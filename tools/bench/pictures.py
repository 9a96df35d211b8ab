"""Sends a server images that it has not seen, alone or while it streams text."""

import base64
import io
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests
from PIL import Image

from hw_plugin import Refusal

_SIDE = 512


def image_part(pixels: bytes, side: int) -> dict[str, Any]:
    """Returns a square of RGB pixels as an image part of a chat message."""
    file = io.BytesIO()
    Image.frombytes("RGB", (side, side), pixels).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def send_image(url: str) -> tuple[float, int]:
    """Sends a random image, and returns the seconds to the first token and the prompt tokens."""
    message: Any = {"role": "user", "content": [image_part(os.urandom(3 * _SIDE**2), _SIDE)]}
    start = time.perf_counter()
    reply = requests.post(
        f"{url}/v1/chat/completions", json={"messages": [message], "max_tokens": 1}
    )
    if not reply.ok:
        raise Refusal(f"This suite needs a model that takes images. The server said: {reply.text}")
    return time.perf_counter() - start, reply.json()["usage"]["prompt_tokens"]


def beside_a_stream(
    url: str, send: Callable[[str], tuple[float, int]] = send_image
) -> tuple[float, float]:
    """Returns a stream's worst gap between tokens during `send`, and `send`'s time, in seconds."""
    # A chat, because that runs on to the model's length.
    message = {"role": "user", "content": "Tell a story."}
    body: Any = {"messages": [message], "ignore_eos": True, "stream": True}
    worst = 0.0
    with (
        ThreadPoolExecutor(1) as pool,
        requests.post(f"{url}/v1/chat/completions", json=body, stream=True) as reply,
    ):
        tokens = reply.iter_content(None)
        next(tokens)
        image, last = pool.submit(send, url), time.perf_counter()
        for _ in tokens:
            now = time.perf_counter()
            worst, last = max(worst, now - last), now
            if image.done():
                return worst, image.result()[0]
    raise Refusal("The text request reached the model's length before the other was answered.")
