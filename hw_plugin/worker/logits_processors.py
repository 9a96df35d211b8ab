"""Users' own logits processors, which are written against the state of vLLM's GPU runner."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.cpu import logits_processors as cpu
from vllm.v1.worker.cpu.states import CPURequestState
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsProcessor,
    build_custom_logits_processors,
)

_BUFFERS = "all_token_ids", "prompt_len", "prefill_len", "total_len"
_BY_ROW = "expanded_idx_mapping", "expanded_local_pos", "input_ids", "pos"
_BY_REQUEST = "idx_mapping", "idx_mapping_np", "seq_lens_upper_bound_np"


class Stage(cpu.LogitsProcessor):
    """Runs a user's logits processor in the CPU sampler. HwSampler tells it of new requests."""

    def __init__(self, processor: LogitsProcessor, has_failed: np.ndarray) -> None:
        """`has_failed` marks requests to hide from the processor, which might raise again."""
        self._processor, self._has_failed = processor, has_failed

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        return False

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        requests = ~self._has_failed[ctx.idx_mapping_np]
        if requests.all():
            return self._processor.apply(logits, ctx).float().contiguous()
        if requests.any():
            rows = ~self._has_failed[ctx.expanded_idx_mapping.numpy()]
            kept = {name: getattr(ctx, name)[rows] for name in _BY_ROW}
            kept |= {name: getattr(ctx, name)[requests] for name in _BY_REQUEST}
            logits[rows] = self._processor.apply(logits[rows], replace(ctx, **kept)).float()
        return logits


def build(config: VllmConfig, requests: CPURequestState) -> list[LogitsProcessor]:
    """Builds the processors named by --logits-processors, and those installed as plugins."""
    state: Any = SimpleNamespace(
        device=requests.device, max_num_reqs=requests.max_num_reqs, vocab_size=requests.vocab_size
    )
    for name in _BUFFERS:
        # There, each buffer has a copy on the device and one on the host. Here they are one.
        buffer = getattr(requests, name)
        setattr(state, name, SimpleNamespace(gpu=buffer, cpu=buffer, np=buffer.numpy()))
    named = config.model_config.logits_processors or ()
    return build_custom_logits_processors(config, state, False, named)
