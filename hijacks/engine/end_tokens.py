from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import EngineCoreRequest

hijack = Hijack(
    "end_tokens",
    summary="Stops at each of the model's end tokens when the engine is in the caller's process.",
    reason="vLLM adds all but the first to `stop_token_ids` and not to the set that its scheduler "
    "reads, which is built again only when a request crosses to another process.",
    retire_when="vLLM keeps the two in step.",
)
hijack.relies_on("vllm.sampling_params:SamplingParams._stop_token_ids_set")


@hijack.around(f"{shared.CLIENTS}:InprocClient.add_request", signature="(self, request)")
def add_request(proceed: Proceed, *, request: EngineCoreRequest) -> None:
    if params := request.sampling_params:
        params._stop_token_ids_set = frozenset(params.stop_token_ids or ())
    proceed()
