from collections.abc import Callable

from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "model_inspection",
    summary="Looks at a model's class in the process that asks about it.",
    reason="The first time that it meets an architecture, vLLM starts a process and imports "
    "itself again, so as not to initialise CUDA. That can double the time to start.",
    retire_when="vLLM does so only where there is an accelerator.",
    dispensable=True,
)


@hijack.around(
    "vllm.model_executor.models.registry:_run_in_subprocess", signature="(fn)", replaces=True
)
def run_here(proceed: Proceed, *, fn: Callable[[], object]) -> object:
    return fn()
