from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

hijack = Hijack(
    "encoder_slices",
    summary="Encodes images, video and audio in slices between steps, so that streams flow on.",
    reason="vLLM runs a whole tower within one step, which on a CPU stops every other request for "
    "many seconds.",
    retire_when="vLLM can spread the encoding of one item over several steps.",
)
hijack.relies_on(
    *members("vllm.v1.core.encoder_cache_manager:EncoderCacheManager", "can_allocate cache_size"),
    "vllm.v1.worker.cpu.encoder_runner:EncoderRunner.prepare_mm_inputs",
    "vllm.v1.request:Request.is_prefill_chunk",
)


@hijack.around(_clients.SCHEDULE, signature=_clients.SCHEDULE_SIGNATURE)
def schedule(proceed: Proceed, scheduler: Scheduler) -> object:
    if not scheduler.vllm_config.model_config.multimodal_config:
        return proceed()
    from hw_plugin.slicing.planner import SlicePlanner
    from hw_plugin.utilities.engine import Metrics

    return SlicePlanner.of(scheduler).schedule(proceed, bool(Metrics.of(scheduler).unchunked))


@hijack.around(f"{_clients.CORE}.post_step", signature="(self, model_executed)")
def post_step(proceed: Proceed, core: EngineCore) -> None:
    proceed()
    # A sleeping engine still steps to finish its bookkeeping, and its weights are gone.
    if (planner := vars(core.scheduler).get("hw_slices")) and not core.model_executor.is_sleeping:
        planner.encode(core.model_executor)
