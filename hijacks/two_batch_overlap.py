from typing import Any

from hijacks import _clients
from hijacks.registry import Hijack

hijack = Hijack(
    "two_batch_overlap",
    summary="Under --enable-dbo, cuts a batch in two, and computes one half while the other "
    "all-reduces.",
    reason="vLLM refuses --enable-dbo on its CPU runner, and its own overlap needs CUDA streams.",
    retire_when="vLLM's CPU runner runs microbatches.",
)


@hijack.wraps(_clients.UNSUPPORTED, signature="(self)")
def unsupported_features(wrapped: Any, config: Any, args: Any, kwargs: Any) -> list[str]:
    return [feature for feature in wrapped() if feature != "microbatching"]


# Outside the wrapper of block_tables, which never calls on: hijacks apply in order of name.
@hijack.wraps(f"{_clients.RUNNER}.prepare_attn", signature="(self, input_batch)")
def prepare_attn(wrapped: Any, runner: Any, args: Any, kwargs: Any) -> Any:
    tables, slots = wrapped(*args, **kwargs)
    if runner.parallel_config.use_ubatching:
        from hw_plugin.parallel.overlap import Overlap

        Overlap.of(runner).plan(tables, slots, *args, **kwargs)
    return tables, slots


@hijack.adds(_clients.WORKER)
def split_history(self: Any) -> list[bool]:
    return list(self.model_runner.hw_overlap.history)
