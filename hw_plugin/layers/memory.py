"""How much memory a worker's weights and KV cache hold."""

from collections.abc import Iterable

import torch
from vllm.v1.worker.gpu_worker import Worker

from hw_plugin.layers import linear


def bytes_of(weight: torch.Tensor) -> int:
    if not isinstance(weight, linear.PackedWeight):
        return weight.nbytes
    total = 0
    for packed, outputs in weight.parts:
        data, maps = packed.data, (packed.order, packed.input_scales)
        if data.dtype == torch.uint8:
            total += sum(each.nbytes for each in (data, *maps) if each is not None)
        else:  # Without the padding.
            total += weight.numel() // weight.shape[-2] * outputs * data.itemsize
    return total


def cache_bytes(caches: Iterable[torch.Tensor]) -> int:
    """Returns the bytes of the layers' caches, which may share their memory."""
    storages = (cache.untyped_storage() for cache in caches)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def held_by(worker: Worker) -> tuple[int, int]:
    """Returns the bytes of the weights, and of the KV cache."""
    weights = sum(map(bytes_of, worker.get_model().parameters()))
    return weights, cache_bytes(worker.model_runner.kv_caches)
