from typing import Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "fair_queues",
    summary="Tokenizes requests' texts in turn, and compiles small grammars beside large ones.",
    reason="vLLM has one queue for each, so a large request holds up every other client.",
    retire_when="vLLM shares its tokenizer and its grammar compiler fairly.",
)
_TOKENIZING = "vllm.renderers.base:_SwappableExecutor"
_GRAMMARS = "vllm.v1.structured_output:StructuredOutputManager"
hijack.relies_on(f"{_TOKENIZING}._inner", f"{_GRAMMARS}.executor")
hijack.joins(shared.middleware)


@hijack.around(f"{_TOKENIZING}.__init__", signature="(self, max_workers)")
@hijack.around(f"{_TOKENIZING}.replace_inner", signature="(self)")
def start_tokenizing(proceed: Proceed, executor: Any) -> None:
    from hw_plugin.features.fairness import fair_queues

    proceed()
    executor._inner = fair_queues.RoundRobin(executor._inner)


@hijack.around(f"{_GRAMMARS}.__init__", signature="(self, vllm_config)")
def start_compiling(proceed: Proceed, manager: Any) -> None:
    from hw_plugin.features.fairness import fair_queues

    proceed()
    if hasattr(manager, "executor"):  # There is none without a tokenizer.
        manager.executor = fair_queues.GrammarCompilers(manager.executor)
