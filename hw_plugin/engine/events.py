"""The events that policies get from the engine core. The scheduler sends those of a step."""

from collections.abc import Callable

from hw_plugin.config.vllm_types import EngineCore, EngineCoreRequest
from hw_plugin.hooks.policy import policies_of


def started(core: EngineCore) -> None:
    for policy in policies_of(core):
        policy.started(core.model_executor)


def request_added(core: EngineCore, request: EngineCoreRequest) -> None:
    for policy in policies_of(core):
        policy.request_added(request)


def between_steps(core: EngineCore) -> None:
    # A sleeping engine still steps to finish its bookkeeping, and its weights are gone.
    for policy in () if core.model_executor.is_sleeping else policies_of(core):
        policy.between_steps(core.model_executor)


def reload_weights(core: EngineCore, reload: Callable[[], object], resets_caches: bool) -> object:
    if resets_caches:
        # First, so that the weights stay as they are if some blocks cannot be freed. Running
        # requests start again. The API server mirrors the processor cache, which must stay.
        core._reset_caches(reset_connector=False, reset_mm_cache=False)
    result = reload()
    for policy in policies_of(core):
        policy.weights_changed(core.model_executor)
    return result
