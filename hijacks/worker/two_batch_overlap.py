from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "two_batch_overlap",
    summary="Under --enable-dbo, cuts a batch in two, and computes one half while the other "
    "all-reduces.",
    reason="vLLM refuses --enable-dbo on its CPU runner, and its own overlap needs CUDA streams.",
    retire_when="vLLM's CPU runner runs microbatches.",
    dispensable=True,
)
hijack.joins(shared.unsupported_features)
hijack.adds(shared.WORKER, name="split_history")(
    shared.delegate("hw_plugin.features.overlap.worker", "split_history")
)
