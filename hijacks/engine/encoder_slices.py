from hijacks import shared
from hijacks.registry import Hijack
from hw_plugin.config.upstream import members

hijack = Hijack(
    "encoder_slices",
    summary="Encodes images, video and audio in slices between steps, so that streams flow on.",
    reason="vLLM runs a whole tower within one step, which on a CPU stops every other request for "
    "many seconds.",
    retire_when="vLLM can spread the encoding of one item over several steps.",
    dispensable=True,
)
hijack.relies_on(
    *members("vllm.v1.core.encoder_cache_manager:EncoderCacheManager", "can_allocate cache_size"),
    "vllm.v1.worker.cpu.encoder_runner:EncoderRunner.prepare_mm_inputs",
    "vllm.v1.request:Request.is_prefill_chunk",
)
shared.add_policies(hijack)
