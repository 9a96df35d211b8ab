from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "fair_batches",
    summary="Schedules the texts of several embedding or reranking requests in turn.",
    reason="vLLM queues each text of a batch as a request, so one short text waits for all of "
    "another client's batch.",
    retire_when="vLLM's scheduler shares steps between API requests.",
    dispensable=True,
)
shared.add_policies(hijack, uses="waiting")
