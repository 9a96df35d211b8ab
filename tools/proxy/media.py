"""Turns a request into one small request for each of its media items."""

import json
from collections.abc import Iterator
from typing import Any

# The backend encodes any beyond these itself.
MAX_ITEMS = 64

_MEDIA = ("image_url", "video_url", "audio_url", "input_audio")
# What an item's embedding depends on, besides the item.
_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    return (item for item in (value if isinstance(value, list) else ()) if isinstance(item, dict))


def encoder_requests(body: bytes) -> list[bytes]:
    """Equal items give equal bytes. A body that is not understood is the backend's to refuse."""
    try:
        request = json.loads(body)
        options = {name: request[name] for name in _OPTIONS if request.get(name)}
        found = {}
        for message in (*_objects(request.get("messages")), *_objects(request.get("input"))):
            for part in _objects(message.get("content")):
                if any(part.get(kind) for kind in _MEDIA):
                    alone = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
                    found[json.dumps(alone | options, sort_keys=True).encode()] = True
        return list(found)[:MAX_ITEMS]
    except (ValueError, AttributeError, RecursionError):
        return []
