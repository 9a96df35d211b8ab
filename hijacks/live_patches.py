from typing import Any

import hijacks
from hijacks import _clients
from hijacks.registry import Hijack

hijack = Hijack(
    "live_patches",
    summary="Lets a server report each hijack's state in its engine cores and workers.",
    reason="A client can call only methods that the engine core and the workers already have.",
    retire_when="vLLM lets a plugin register engine utilities.",
)


@hijack.adds(_clients.WORKER, name="hijack_states")
def on_worker(self: Any) -> dict[str, Any]:
    engine = self.parallel_config.data_parallel_index
    return hijacks.report(f"engine {engine}, worker {self.rank}")


@hijack.adds(_clients.CORE, name="hijack_states")
def on_core(self: Any) -> list[dict[str, Any]]:
    own = hijacks.report(f"engine {self.vllm_config.parallel_config.data_parallel_index}")
    return [own, *self.collective_rpc("hijack_states")]
