"""A client's `uuid` for an image, a video or a sound is only its own name for what it has sent.

vLLM takes it for the content, in caches that all clients share.
"""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Callable, Mapping
from typing import Any

from cachetools import LRUCache

from hw_plugin.config.vllm_types import ProcessorInputs

Hashes = dict[str, list[str]]
# vLLM makes uuids of its own too, which never start so.
_CLIENTS = "client-"
# From vLLM's hash of a client's name to the hash of the content that was last sent under it.
_contents: LRUCache[str, str] = LRUCache(1 << 16)
_lock = threading.Lock()


def within_salt(prompt: Mapping[str, Any]) -> Mapping[str, Any]:
    def salted(uuid: str | None) -> str | None:
        both = json.dumps([prompt.get("cache_salt") or None, uuid]).encode()
        return None if uuid is None else _CLIENTS + hashlib.sha256(both).hexdigest()

    if not (given := prompt.get("multi_modal_uuids")):
        return prompt
    uuids = {
        modality: [*map(salted, [names] if isinstance(names, str) else names)]
        for modality, names in given.items()
    }
    return {**prompt, "multi_modal_uuids": uuids}


def hashes_of_content(inputs: ProcessorInputs, hashes: Callable[[], Hashes]) -> Hashes:
    """Returns each media item's content hash, even if the client has given the item a uuid.

    `hashes` is vLLM's own function, which hashes the content of an item that has no uuid.
    """
    uuids, items = inputs.mm_uuid_items or {}, inputs.mm_data_items
    named = [
        (modality, n, items[modality].get_item_for_hash(n) is not None)
        for modality in uuids.keys() & items.keys()
        for n, uuid in enumerate(uuids[modality])
        if uuid and uuid.startswith(_CLIENTS)
    ]
    by_name = hashes()
    if not named:
        return by_name
    unnamed: dict[str, Any] = {modality: [*names] for modality, names in uuids.items()}
    for modality, n, is_sent in named:
        if is_sent:
            unnamed[modality][n] = None
    inputs.mm_uuid_items = unnamed
    try:
        found = hashes()
    finally:
        inputs.mm_uuid_items = uuids
    with _lock:
        for modality, n, is_sent in named:
            name = f"{modality}:{by_name[modality][n]}"
            if is_sent:
                _contents[name] = found[modality][n]
            else:  # vLLM refuses an unknown name, since no cache has it.
                found[modality][n] = _contents.get(name, name)
    return found
