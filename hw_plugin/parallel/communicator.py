"""vLLM's device communicator, with our collectives for the tensor- and data-parallel groups."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from hw_plugin import logger
from hw_plugin.native.library import FLOAT_TYPES
from hw_plugin.parallel import shared_buffer
from hw_plugin.parallel.collectives import Collectives


class HwCommunicator(DeviceCommunicatorBase):
    ours: Collectives | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        kind = {"tp": "tensor", "dp": "data"}.get(self.unique_name.partition(":")[0])
        if not kind:
            return
        config = get_current_vllm_config()
        # Hidden states of the largest step, even in float32. Untouched pages cost nothing.
        tokens, width = (
            config.scheduler_config.max_num_batched_tokens,
            config.model_config.get_hidden_size(),
        )
        assert self.device_group
        overlaps = config.parallel_config.use_ubatching
        self.ours = Collectives(
            self.device_group, shared_buffer.host(), max(4 * tokens * width, 1 << 22), overlaps
        )
        way = "shared memory" if self.ours.hosts == 1 else f"gloo, between {self.ours.hosts} hosts"
        logger.info("%d %s-parallel ranks all-reduce through %s.", self.world_size, kind, way)

    def all_reduce(self, input_: Tensor) -> Tensor:
        if self.ours and input_.dtype in FLOAT_TYPES and input_.dim() and input_.numel():
            return self.ours.all_reduce(input_)
        return super().all_reduce(input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        if self.ours and dim in (1, -1) and self.ours.can_gather(input_):
            return self.ours.side_by_side(input_.contiguous())
        return super().all_gather(input_, dim)

    def destroy(self) -> None:
        self.ours = None
