from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "ec_connector",
    summary="Contains the failures of any encoder-cache connector: a lost entry is encoded again, "
    "or fails its own request.",
    reason="vLLM's engine dies if an entry that the scheduler counted as a hit does not load, or "
    "if a save raises.",
    retire_when="vLLM's runner recovers from a failed load or save of an encoder output.",
    dispensable=True,
)
shared.add_policies(hijack, uses="_preempt_request")
# The worker's side is the runner's ECConnectorMixin, which is active only while this hijack is.
hijack.relies_on("vllm.v1.worker.cpu.ec_connector:ActiveECConnector.maybe_get_output")
