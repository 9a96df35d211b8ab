from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.v1.worker.cpu.input_batch import InputBatch
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

hijack = Hijack(
    "two_batch_overlap",
    summary="Under --enable-dbo, cuts a batch in two, and computes one half while the other "
    "all-reduces.",
    reason="vLLM refuses --enable-dbo on its CPU runner, and its own overlap needs CUDA streams.",
    retire_when="vLLM's CPU runner runs microbatches.",
)


@hijack.around(_clients.UNSUPPORTED, signature="(self)")
def unsupported_features(proceed: Proceed) -> list[str]:
    return [feature for feature in proceed() if feature != "microbatching"]


# Hijacks apply in order of name, so this is outside the wrapper of block_tables. It has to be,
# because that one never calls the function that it wraps.
@hijack.around(f"{_clients.RUNNER}.prepare_attn", signature="(self, input_batch)")
def prepare_attn(
    proceed: Proceed, runner: StandaloneCPUModelRunner, *, input_batch: InputBatch
) -> object:
    tables, slots = proceed()
    if runner.parallel_config.use_ubatching:
        from hw_plugin.parallel.overlap import Overlap

        Overlap.of(runner).plan(tables, slots, input_batch)
    return tables, slots


@hijack.adds(_clients.WORKER)
def split_history(self: Worker) -> list[bool]:
    return list(vars(self.model_runner)["hw_overlap"].history)
