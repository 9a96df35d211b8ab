"""The bytes of a stored entry, and its key. docs/encoder-store.md is the contract."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor

from hw_plugin.connectors import identity
from hw_plugin.connectors.identity_fields import Reach

if TYPE_CHECKING:
    import numpy as np
    from vllm.config import VllmConfig

FORMAT, VERSION = "vllm-hw-plugin/encoder-output", "1"
_TENSOR = "embedding"
_UNSET_IF_EMPTY = "hf_overrides", "media_io_kwargs", "mm_processor_kwargs", "video_pruning_rate"


class Damaged(ValueError):
    """These bytes are not a whole entry for this key."""


class OtherVersion(ValueError):
    """A later release wrote this entry."""


def _digest(value: object, data: bytes | np.ndarray = b"") -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=str)
    digest = hashlib.sha256(text.encode())
    digest.update(memoryview(data) if isinstance(data, bytes) else data.data)
    return digest.hexdigest()


def _checksum(key: str, tensor: Tensor) -> str:
    about = [key, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
    return _digest(about, tensor.reshape(-1).view(torch.uint8).numpy())


def deployment(config: VllmConfig) -> dict[str, Any]:
    """Returns the part of the identity that an encoder's output depends on, as the key spells it.

    What is unset is left out, so a setting that vLLM adds changes no key until someone uses it.
    """
    model, known = config.model_config, identity.of(config)
    settings = known.that_change(Reach.ENCODER).items()
    factors = {name.rpartition(".")[2]: value for name, value in settings} | {
        "model": model.model,
        "revision": known.weights,
        "dtype": str(model.dtype).removeprefix("torch."),
        "hf_overrides": None if callable(model.hf_overrides) else model.hf_overrides,
    }
    return {name: value for name, value in factors.items() if value or name not in _UNSET_IF_EMPTY}


def key_of(deployment: dict[str, Any], identifier: str) -> str:
    """Returns an entry's key. `identifier` covers the item, request options and encoder LoRA."""
    return _digest([deployment, identifier])


def encode(key: str, tensor: Tensor) -> bytes:
    tensor = tensor.contiguous()
    about = {"format": FORMAT, "version": VERSION, "sha256": _checksum(key, tensor)}
    return safetensors.torch.save({_TENSOR: tensor}, about)


def decode(key: str, data: bytes) -> Tensor:
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        kind, version = header["format"], int(header["version"])
        if kind == FORMAT and version > int(VERSION):
            raise OtherVersion(f"it has format version {version}, and this release reads {VERSION}")
        tensor = safetensors.torch.load(data)[_TENSOR]
        intact = (kind, header["version"]) == (FORMAT, VERSION)
        intact = intact and header["sha256"] == _checksum(key, tensor)
    except OtherVersion:
        raise
    except Exception as error:
        raise Damaged(f"it cannot be parsed ({error!r})") from error
    if not intact:
        raise Damaged("its checksum does not match")
    return tensor
