"""The scheduler's side of multi-step decoding: how many passes a step may run.

On a small model, scheduling a step and preparing its inputs take a good part of its time. So when
every request is decoding and none is waiting, the scheduler sends a `PlannedStep`, and the
model runner decodes several tokens for each request before it answers. They all go in the KV block
that the step's own token is in, so nothing more is allocated.
"""

import math
import time
from dataclasses import dataclass, field, fields

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from hw_plugin.config.model import has_own_clocks
from hw_plugin.connectors.feature import has_peers
from hw_plugin.hooks.policy import Policy, Step, stop_tokens

# How long a step of several passes should take at most. A token, an abort or a new request may
# wait this long.
STEP_SECONDS = 0.05


@dataclass
class PlannedStep(SchedulerOutput):
    passes: int = 1
    # By request, the tokens that end it. The step ends with the pass that draws one.
    stop_tokens: dict[str, set[int]] = field(default_factory=dict)


def _needs_every_step(config: VllmConfig) -> bool:
    """Whether something besides the requests takes part in each step, or reports on it."""
    model, parallel = config.model_config, config.parallel_config
    return bool(
        has_peers(config)
        or config.ec_transfer_config
        or parallel.pipeline_parallel_size > 1
        or parallel.use_ubatching  # A batch is cut in two only while its inputs are prepared.
        or parallel.data_parallel_size > 1  # vLLM sets this to 1 for ranks that run apart.
        or has_own_clocks(config)
        or model.return_sampling_mask
        or model.enable_trace_replay
        or config.observability_config.enable_mfu_metrics
        or envs.VLLM_COMPUTE_NANS_IN_LOGITS
    )


class SeveralPasses(Policy):
    hijacks = ("multi_step",)

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        sizes = [group.block_size for group in scheduler.kv_cache_config.kv_cache_groups]
        self._block_size = math.gcd(scheduler.hash_block_size, *sizes)
        # How many requests the last step decoded, or 0 if it did anything else, and how long each
        # of its passes took.
        self._decoding, self._pass_seconds = 0, math.inf

    @staticmethod
    def applies(config: VllmConfig) -> object:
        return not _needs_every_step(config)

    def _room(self, request: Request) -> int:
        """How many passes this request can take, the step's own included."""
        if request.use_structured_output or request.resumable:
            return 1
        # A block's last token gets a step of its own, in which vLLM enters the block, and a hybrid
        # model's state, in the prefix cache.
        position = request.num_computed_tokens - 1
        return min(
            self._block_size - 1 - position % self._block_size,
            request.max_tokens - request.num_output_tokens,
            self.scheduler.max_model_len - request.num_tokens,
        )

    def _only_decodes(self, step: SchedulerOutput, requests: list[Request]) -> bool:
        return (
            not (step.scheduled_new_reqs or step.scheduled_encoder_inputs)
            and step.total_num_scheduled_tokens == len(requests)
            and self.scheduler.get_request_counts() == (len(requests), 0)
            and all(each.num_output_tokens and not each.is_prefill_chunk for each in requests)
        )

    def after_schedule(self, step: Step) -> None:
        output, before = step.output, self._decoding
        requests = [self.scheduler.requests[name] for name in output.num_scheduled_tokens]
        self._decoding = len(requests) if self._only_decodes(output, requests) else 0
        # A user's scheduler may send a class of its own, which a PlannedStep could not stand for.
        may_plan = type(output) is SchedulerOutput and not step.one_pass
        if 0 < self._decoding <= before and may_plan:
            passes = min(int(STEP_SECONDS / self._pass_seconds), *map(self._room, requests))
            if passes > 1:
                given = {each.name: getattr(output, each.name) for each in fields(output)}
                stops = {request.request_id: stop_tokens(request) for request in requests}
                step.output = PlannedStep(**given, passes=passes, stop_tokens=stops)

    def before_update(self, step: Step) -> None:
        """Counts the later passes' tokens as computed, since vLLM has counted only one."""
        if isinstance(step.output, PlannedStep):
            step.passes = len(step.result.sampled_token_ids[0])
            for name in step.output.num_scheduled_tokens:
                request = self.scheduler.requests.get(name)
                # One that was aborted is gone, and one that was preempted has nothing computed.
                if request and request.num_computed_tokens:
                    request.num_computed_tokens += step.passes - 1
        self._pass_seconds = (time.perf_counter() - step.start) / step.passes
