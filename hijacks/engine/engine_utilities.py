from hijacks import shared
from hijacks.registry import Hijack
from hw_plugin.features.utilities import calls

hijack = Hijack(
    "engine_utilities",
    summary="Adds latency, memory, FLOP utilisation, recapture and unchunked scheduling to every "
    "engine client.",
    reason="vLLM has no way to add a method to its clients or its engine core, and reports no "
    "timing for single steps.",
    retire_when="vLLM lets a plugin register engine utilities and observe each step.",
    dispensable=True,
)


shared.add_utilities(hijack, calls.ENGINE, "hw_plugin.features.utilities.engine")
for call in calls.ENGINE:
    if call is not calls.init_metric:  # Workers number their steps, and need no reset.
        on_worker = shared.delegate("hw_plugin.features.utilities.worker", call.__name__)
        hijack.adds(shared.WORKER, name=call.__name__)(on_worker)
shared.add_policies(hijack, uses="current_step")
hijack.relies_on("vllm.v1.request:Request.next_decode_eligible_step")
