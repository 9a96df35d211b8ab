from collections.abc import Callable, Iterator
from typing import Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "long_inputs",
    summary="Says which input of a batch is too long, its length, and how to truncate it.",
    reason="vLLM refuses the whole batch, and names neither the input nor its true length.",
    retire_when="vLLM's error does.",
    dispensable=True,
)


@hijack.around(shared.RUN_POOLING, signature=shared.RUN_POOLING_SIGNATURE)
def run_pooling(
    proceed: Proceed, *, io_processor: Any, request_factory: Callable[[], Iterator[Any]]
) -> object:
    from hw_plugin.features.embeddings.long_inputs import Numbering

    numbered = Numbering(io_processor)
    return proceed(io_processor=numbered, request_factory=lambda: enumerate(request_factory()))


@hijack.around(
    "vllm.entrypoints.pooling.base.serving:PoolingBaseServing._preprocessing",
    signature="async (self, io_processor, ctx)",
)
async def preprocess(proceed: Proceed, *, io_processor: Any) -> object:
    from hw_plugin.features.embeddings.long_inputs import Numbering

    return await proceed(io_processor=Numbering(io_processor))
