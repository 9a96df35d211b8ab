"""An instance that encodes and publishes, and has no language model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.outputs import ModelRunnerOutput, make_empty_encoder_model_runner_output

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner


def drop_head(model: nn.Module) -> None:
    """vLLM leaves out what a model marks as its language model, and some do not mark the head."""
    for module in model.modules():
        if isinstance(module, ParallelLMHead):
            module.weight = nn.Parameter(torch.empty(0), requires_grad=False)


@torch.inference_mode()
def execute(
    runner: StandaloneCPUModelRunner, step: SchedulerOutput, original: Callable[[Any], Any]
) -> Any:
    if not step.total_num_scheduled_tokens:
        return original(step)
    # Told that there are no tokens, vLLM's step updates its requests and does nothing else.
    original(dataclasses.replace(step, total_num_scheduled_tokens=0, ec_connector_metadata=None))
    with runner.ec_connector.maybe_get_output(step) as report:
        runner.model_state.execute_mm_encoder(step.scheduled_encoder_inputs)
    return ModelRunnerOutput.with_ec_conn_output(
        make_empty_encoder_model_runner_output(step), report
    )
