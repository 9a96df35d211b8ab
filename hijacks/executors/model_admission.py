from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.startup import admission

hijack = Hijack(
    "model_admission",
    summary="Under `hw-plugin serve`, holds a model back until there is memory for it.",
    reason="vLLM goes from a model's configuration straight to loading its weights.",
    retire_when="vLLM has a hook between the two.",
    dispensable=True,
)


@hijack.around(
    "vllm.v1.engine.utils:launch_core_engines",
    signature="(vllm_config, executor_class, collect_stats, addresses)",
)
def launch_engines(proceed: Proceed, *, vllm_config: VllmConfig) -> object:
    if admission.wait_for_room:
        admission.wait_for_room(vllm_config)
    return proceed()
