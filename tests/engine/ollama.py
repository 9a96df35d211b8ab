"""Writes a store as `ollama pull` leaves it."""

import hashlib
import json


def add(store, name, **layers):
    """`name` is HOST/NAMESPACE/MODEL/TAG. A layer is a file's bytes, by its kind."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        media = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media, "digest": f"sha256:{digest}", "size": len(data)})
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest
