"""Chooses an item's encoder, and finds out soon when one has stopped answering."""

import asyncio
import hashlib
import logging
import time

import aiohttp

from ..gateway import healthy

logger = logging.getLogger(__name__)

# Seconds: between health checks while an item is out, for the item itself, and for which an encoder
# that failed is left alone.
_CHECK_EVERY, _ITEM, _REST = 2, 600, 10


class Encoders:
    def __init__(self, urls: list[str], session: aiohttp.ClientSession) -> None:
        self._urls, self._session = urls, session
        self._resting_until = dict.fromkeys(urls, 0.0)

    async def encode(self, item: bytes, headers: dict[str, str]) -> None:
        """Sends an item to its encoder, trying the next on failure. Returns even if all fail."""
        digest = hashlib.sha256(item).digest()
        # Rendezvous hashing: losing an encoder moves only that encoder's items.
        for url in sorted(self._urls, key=lambda u: hashlib.sha256(digest + u.encode()).digest()):
            if time.monotonic() < self._resting_until[url]:
                continue
            try:
                status = await self._watched(url, item, headers)
            except (aiohttp.ClientError, TimeoutError) as error:
                logger.warning("The encoder %s does not answer: %r", url, error)
                self._resting_until[url] = time.monotonic() + _REST
                continue
            if status != 200:
                logger.warning("The encoder %s answered %d.", url, status)
            # Another encoder would refuse a bad item too, and the backend will say why.
            if status < 500:
                return

    async def _post(self, url: str, item: bytes, headers: dict[str, str]) -> int:
        headers = headers | {"Content-Type": "application/json"}
        route = f"{url}/v1/chat/completions"
        async with self._session.post(
            route, data=item, headers=headers, allow_redirects=False
        ) as reply:
            await reply.read()
            return reply.status

    async def _watched(self, url: str, item: bytes, headers: dict[str, str]) -> int:
        """Posts an item, polling health to tell a hung encoder from one busy for minutes."""
        posting = asyncio.create_task(self._post(url, item, headers))
        try:
            async with asyncio.timeout(_ITEM):
                while not (await asyncio.wait([posting], timeout=_CHECK_EVERY))[0]:
                    if not (await healthy(self._session, url) or posting.done()):
                        raise TimeoutError("it fails its health check")
            return posting.result()
        finally:
            posting.cancel()
