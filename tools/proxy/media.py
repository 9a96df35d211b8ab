"""Turns a request into one small request for each of its media items."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

# The backend encodes any beyond these itself.
MAX_ITEMS = 64
# Each item's request holds a copy of the options. With larger ones the backend encodes them all.
MAX_OPTION_BYTES = 1 << 14

_MEDIA = ("image_url", "video_url", "audio_url", "input_audio")
# What an item's embedding depends on, besides the item.
_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    return (item for item in (value if isinstance(value, list) else ()) if isinstance(item, dict))


def _items(request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for message in itertools.chain(
        _objects(request.get("messages")), _objects(request.get("input"))
    ):
        for part in _objects(message.get("content")):
            if any(part.get(kind) for kind in _MEDIA):
                # Responses may leave `detail` out, and the encoder's chat route needs it.
                yield {"detail": "auto"} | part if part.get("type") == "input_image" else part


def encoder_requests(body: bytes) -> list[bytes]:
    """Returns a request body for each distinct media item, with equal bytes for equal items.

    Returns none for a body that it cannot parse, which the backend will refuse.
    """
    try:
        request = json.loads(body)
        options = {name: request[name] for name in _OPTIONS if request.get(name)}
        if len(json.dumps(options)) > MAX_OPTION_BYTES:
            return []
        found = {}
        for part in itertools.islice(_items(request), MAX_ITEMS):
            alone = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
            found[json.dumps(alone | options, sort_keys=True).encode()] = True
        return list(found)
    except (ValueError, AttributeError, RecursionError):
        return []
