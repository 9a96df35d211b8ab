from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "batch_defaults",
    summary="Gives every host the same default limits on a batch, whatever its memory.",
    reason="vLLM takes a host with 70 GiB for a large GPU, and gives it steps of up to 16,384 "
    "tokens and 1,024 requests.",
    retire_when="vLLM asks the platform for these defaults.",
    dispensable=True,
)


@hijack.around("vllm.engine.arg_utils:EngineArgs.get_batch_defaults", signature="(cls, world_size)")
def get_batch_defaults(proceed: Proceed) -> tuple[dict[object, int], dict[object, int]]:
    from vllm.usage.usage_lib import UsageContext

    tokens, requests = proceed()
    offline, served = UsageContext.LLM_CLASS, UsageContext.OPENAI_API_SERVER
    return tokens | {offline: 8192, served: 2048}, requests | {offline: 256, served: 256}
