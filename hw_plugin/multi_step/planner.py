"""The scheduler's side of multi-step decoding: how many passes a step may run.

On a small model, scheduling a step and preparing its inputs take a good part of its time. So when
every request is decoding and none is waiting, the scheduler attaches a `Plan` to the step, and the
model runner decodes several tokens for each request before it answers. They all go in the KV block
that the step's own token is in, so nothing more is allocated.
"""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

# How long a step of several passes should take at most. A token, an abort or a new request may
# wait this long.
STEP_SECONDS = 0.05


class Plan(NamedTuple):
    passes: int
    # By request, the tokens that end it. The step ends with the pass that draws one.
    stop_tokens: dict[str, set[int]]


def plan_of(step: SchedulerOutput) -> Plan | None:
    return vars(step).get("hw_plan")


def passes_run(step: SchedulerOutput, output: ModelRunnerOutput) -> int:
    return len(output.sampled_token_ids[0]) if plan_of(step) else 1


def _needs_every_step(config: VllmConfig) -> bool:
    """Whether something besides the requests takes part in each step, or reports on it."""
    from vllm import envs

    model, parallel = config.model_config, config.parallel_config
    return bool(
        config.speculative_config
        or config.kv_transfer_config
        or config.ec_transfer_config
        or parallel.pipeline_parallel_size > 1
        or parallel.use_ubatching  # A batch is cut in two only while its inputs are prepared.
        or parallel.data_parallel_size > 1  # vLLM sets this to 1 for ranks that run apart.
        # Each rank has its own scheduler there, and their clocks would give different plans.
        or parallel.distributed_executor_backend == "external_launcher"
        or model.return_sampling_mask
        or model.enable_trace_replay
        or config.observability_config.enable_mfu_metrics
        or envs.VLLM_COMPUTE_NANS_IN_LOGITS
    )


def _stop_tokens(request: Request) -> set[int]:
    params = request.sampling_params
    assert params
    return {
        token
        for token in (params.eos_token_id, *(params.stop_token_ids or ()))
        if token is not None
    }


class Planner:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._enabled = not _needs_every_step(scheduler.vllm_config)
        sizes = [group.block_size for group in scheduler.kv_cache_config.kv_cache_groups]
        self._block_size = math.gcd(scheduler.hash_block_size, *sizes)
        # How many requests the last step decoded, or 0 if it did anything else, and how long each
        # of its passes took.
        self._decoding, self._pass_seconds = 0, math.inf
        self._start = 0.0

    @staticmethod
    def of(scheduler: Scheduler) -> Planner:
        if "hw_planner" not in vars(scheduler):
            vars(scheduler)["hw_planner"] = Planner(scheduler)
        return vars(scheduler)["hw_planner"]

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
            self._scheduler.max_model_len - request.num_tokens,
        )

    def _only_decodes(self, step: SchedulerOutput, requests: list[Request]) -> bool:
        return (
            not (step.scheduled_new_reqs or step.scheduled_encoder_inputs)
            and step.total_num_scheduled_tokens == len(requests)
            and self._scheduler.get_request_counts() == (len(requests), 0)
            and all(each.num_output_tokens and not each.is_prefill_chunk for each in requests)
        )

    def scheduled(self, step: SchedulerOutput) -> None:
        """Right after schedule(), which has already counted the step's tokens as computed."""
        if not self._enabled:
            return
        requests = [self._scheduler.requests[name] for name in step.num_scheduled_tokens]
        before, self._start = self._decoding, time.perf_counter()
        self._decoding = len(requests) if self._only_decodes(step, requests) else 0
        if 0 < self._decoding <= before:
            passes = min(int(STEP_SECONDS / self._pass_seconds), *map(self._room, requests))
            if passes > 1:
                stops = {request.request_id: _stop_tokens(request) for request in requests}
                vars(step)["hw_plan"] = Plan(passes, stops)

    def completed(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        """Before update_from_output, which takes any number of tokens for a request."""
        passes = passes_run(step, output)
        self._pass_seconds = (time.perf_counter() - self._start) / passes
        for name in step.num_scheduled_tokens if passes > 1 else ():
            request = self._scheduler.requests.get(name)
            # One that was aborted is gone, and one that was preempted has nothing computed.
            if request and request.num_computed_tokens:
                request.num_computed_tokens += passes - 1
