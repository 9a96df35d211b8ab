"""Bounds the decoded images that a server's requests hold. A small file can hold a large one."""

import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from io import BytesIO
from threading import Lock
from typing import Any

from PIL import Image
from starlette.types import ASGIApp
from vllm import envs
from vllm.exceptions import GracefulHTTPError

from hw_plugin.host import Host

_PIXEL_BYTES = 4
_SHARE_OF_MEMORY, _LARGEST_AT_ONCE = 1 / 4, 8
# Small images may go this far over the limit, so that large ones cannot shut them out.
_SMALL_PIXELS, _SMALL_EXCESS = 1 << 22, 1.25


class ImageMemory:
    def __init__(self, most_pixels: int | None = None) -> None:
        self._most = most_pixels or max(
            int(Host().memory().total * _SHARE_OF_MEMORY) // _PIXEL_BYTES,
            _LARGEST_AT_ONCE * envs.VLLM_MAX_IMAGE_PIXELS,
        )
        # Freeing an image takes no lock, since the collector may do it while the lock is held.
        self._held: dict[object, int] = {}
        self._lock = Lock()

    def _take(self, claim: object, pixels: int) -> bool:
        most = self._most * (_SMALL_EXCESS if pixels <= _SMALL_PIXELS else 1)
        with self._lock:
            if fits := sum(self._held.copy().values()) + pixels <= most:
                self._held[claim] = pixels
        return fits

    def decode(self, data: bytes, decode: Callable[[], Any]) -> Any:
        pixels, claim = 0, object()
        with suppress(Exception), Image.open(BytesIO(data)) as header:  # vLLM says what is wrong.
            pixels = header.width * header.height
        if pixels > envs.VLLM_MAX_IMAGE_PIXELS > 0:
            return decode()  # It refuses.
        if not self._take(claim, pixels):
            gc.collect()  # A failed request's traceback holds its images in a cycle.
            if not self._take(claim, pixels):
                message = "The server holds too many large images. Try again shortly."
                raise GracefulHTTPError(message, HTTPStatus.TOO_MANY_REQUESTS)
        try:
            image = decode()
        except BaseException:
            del self._held[claim]
            raise
        weakref.finalize(image.media, self._held.pop, claim)
        return image


# Empty in a program that is no server, which may decode as many images as it likes.
_of_server: list[ImageMemory] = []


def limiting_images(app: ASGIApp) -> ASGIApp:
    _of_server[:] = [ImageMemory()]
    return app


def decode(data: bytes, original: Callable[[], Any]) -> Any:
    return _of_server[0].decode(data, original) if _of_server else original()
