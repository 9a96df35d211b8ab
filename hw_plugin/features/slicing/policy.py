"""The scheduler's side: holds a request back at each item until the workers have encoded it.

vLLM already stops a prompt just short of an item for which its encoder cache has no room. So we
answer that there is none, and give the workers a slice of time for the item after each step.
"""

from __future__ import annotations

import time
from typing import Any

from vllm.config import VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor import Executor
from vllm.v1.request import Request

from hw_plugin.config.model import has_own_clocks
from hw_plugin.config.subclassing import extend
from hw_plugin.hooks.policy import Limits, Policy, Step

# A slice is so many times as long as the step before it, so that an image takes little longer
# than it would alone, but within these bounds, in seconds.
SHARE, SHORTEST, LONGEST = 14, 0.2, 0.7

# The most tokens that a step takes of a prompt with media, while another request is decoding.
# Products are at their full rate well below this.
CHUNK = 192


def _can_slice(config: VllmConfig) -> bool:
    media = config.model_config.multimodal_config
    assert media
    return not (
        config.ec_transfer_config  # The connector decides where each item is encoded.
        or media.mm_encoder_tp_mode == "data"  # Ranks would reach different places to pause.
        or media.mm_processor_cache_type == "shm"  # The scheduler holds only a handle to an item.
        or has_own_clocks(config)
        # They belong to the step that encodes an item.
        or config.observability_config.enable_mm_processor_stats
    )


class _OnlyEncoded(EncoderCacheManager):
    policy: EncoderSlices

    def can_allocate(self, request: Request, input_id: int, *args: Any, **kwargs: Any) -> bool:
        if self.policy.holds_back(request, request.mm_features[input_id]):
            return False
        return super().can_allocate(request, input_id, *args, **kwargs)


class EncoderSlices(Policy):
    hijacks = ("encoder_slices",)

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._enabled = _can_slice(scheduler.vllm_config)
        self._active, self._step_start = False, 0.0
        # By identifier: the requests that wait for each item, those items that are not yet
        # encoded, in order, and the embeddings in each that is.
        self._owners: dict[str, set[str]] = {}
        self._queue: dict[str, MultiModalFeatureSpec] = {}
        self._ready: dict[str, int] = {}
        self._begun: str | None = None
        if self._enabled:
            extend(scheduler.encoder_cache_manager, _OnlyEncoded).policy = self

    @staticmethod
    def applies(config: VllmConfig) -> object:
        model = config.model_config
        decodes = model.runner_type == "generate" and not config.is_mm_encoder_only
        return model.multimodal_config and decodes and not model.is_encoder_decoder

    def _is_full(self) -> bool:
        """Whether the outputs that wait outside vLLM's encoder cache have reached its size."""
        return sum(self._ready.values()) >= self.scheduler.encoder_cache_manager.cache_size

    def holds_back(self, request: Request, item: MultiModalFeatureSpec) -> bool:
        name = item.identifier
        if not self._active or item.data is None or item.modality == "prompt_embeds":
            return False
        if self._is_full():  # Holding it back could leave no request able to go on.
            return False
        if name not in self._owners:
            self._queue[name] = item
        self._owners.setdefault(name, set()).add(request.request_id)
        return name in self._queue

    def _forget(self, name: str) -> None:
        for held in (self._owners, self._queue, self._ready):
            held.pop(name, None)
        if name == self._begun:
            self._begun = None

    def _chunk(self, limits: Limits) -> int:
        """The limit on each prompt's tokens in the coming step, where 0 is none."""
        scheduler, config = self.scheduler, self.scheduler.scheduler_config
        given, running = limits.tokens_per_prompt, scheduler.running
        if given or config.disable_chunked_mm_input or not limits.chunks_prompts:
            return given
        if self._enabled:
            has_media = self._ready or any(r.mm_features and r.is_prefill_chunk for r in running)
        else:  # A prompt's items may be ready at any step.
            requests = scheduler.requests.values()
            has_media = any(r.mm_features and not r.num_output_tokens for r in requests)
        if has_media and not all(request.is_prefill_chunk for request in running):
            # A hybrid model's chunks must hold a whole block.
            return max(CHUNK, scheduler.cache_config.block_size)
        return 0

    def before_schedule(self, step: Step) -> None:
        self._active, self._step_start = self._enabled and not step.whole_prompts, time.monotonic()
        if not step.whole_prompts:
            step.limits.tokens_per_prompt = self._chunk(step.limits)

    def after_schedule(self, step: Step) -> None:
        for request, indices in step.output.scheduled_encoder_inputs.items():
            for index in indices:
                self._forget(self.scheduler.requests[request].mm_features[index].identifier)

    def _encode(self, executor: Executor, new: object, seconds: float) -> bool:
        """Has the workers encode for so long, and returns whether the current item has ended."""
        arguments = "encode_slice", [*self._owners], new, seconds
        # A later pipeline stage has no tower, and answers None.
        return False not in executor.collective_rpc("call_hook", args=arguments)

    def between_steps(self, executor: Executor) -> None:
        requests = self.scheduler.requests
        abandoned = [name for name, owners in self._owners.items() if owners.isdisjoint(requests)]
        for name in abandoned:
            self._forget(name)
        if abandoned:
            self._encode(executor, None, 0)
        now = time.monotonic()
        end = now + min(max(SHARE * (now - self._step_start), SHORTEST), LONGEST)
        while self._queue and not self._is_full() and (left := end - time.monotonic()) > 0:
            name, item = next(iter(self._queue.items()))
            new = None if name == self._begun else (name, item.modality, item.data)
            self._begun = name
            if self._encode(executor, new, left):
                self._ready[name] = self._queue.pop(name).mm_position.get_num_embeds()
