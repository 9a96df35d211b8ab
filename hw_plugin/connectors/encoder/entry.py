"""The bytes of a stored entry, and its key. docs/encoder-store.md is the contract."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor

from hw_plugin.config.model import halves_weights
from hw_plugin.connectors import weights_identity

if TYPE_CHECKING:
    import numpy as np
    from vllm.config import VllmConfig

FORMAT, VERSION = "vllm-hw-plugin/encoder-output", "1"
_TENSOR = "embedding"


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
    """All in a VllmConfig that an encoder's output depends on. What is unset is left out."""
    model, media = config.model_config, config.model_config.multimodal_config
    factors = {
        "model": model.model,
        "revision": weights_identity.of_checkpoint(model),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "random_weights": config.load_config.load_format == "dummy",
        "hf_overrides": model.hf_overrides,
        "float16_weights": halves_weights(model),
        **{
            name: getattr(media, name, None)
            for name in ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")
        },
    }
    return {name: value for name, value in factors.items() if value}


def key_of(deployment: dict[str, Any], identifier: str) -> str:
    """vLLM's identifier covers the item, a request's own processor options and a tower adapter."""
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
