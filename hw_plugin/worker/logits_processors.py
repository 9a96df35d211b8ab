"""Users' own logits processors, which are written against the state of vLLM's GPU runner."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from vllm.v1.worker.cpu import logits_processors as cpu
from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.cpu.states import CPURequestState
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

_BUFFERS = "all_token_ids", "prompt_len", "prefill_len", "total_len"


class Stage(cpu.LogitsProcessor):
    """One of them in the CPU sampler's pipeline. Our sampler tells it of new requests."""

    def __init__(self, processor: LogitsProcessor) -> None:
        self._processor = processor

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        return False

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        return self._processor.apply(logits, ctx).float().contiguous()


def build(config: VllmConfig, requests: CPURequestState) -> list[LogitsProcessor]:
    """Those of --logits-processors, and those that packages have installed as plugins."""
    state: Any = SimpleNamespace(
        device=requests.device, max_num_reqs=requests.max_num_reqs, vocab_size=requests.vocab_size
    )
    for name in _BUFFERS:
        # There, each buffer has a copy on the device and one on the host. Here they are one.
        buffer = getattr(requests, name)
        setattr(state, name, SimpleNamespace(gpu=buffer, cpu=buffer, np=buffer.numpy()))
    named = config.model_config.logits_processors or ()
    return build_custom_logits_processors(config, state, False, named)
