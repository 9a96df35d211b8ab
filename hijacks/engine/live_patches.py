from typing import Any

import hijacks
from hijacks import shared
from hijacks.registry import Hijack
from hw_plugin.config.vllm_types import EngineCore, Worker

hijack = Hijack(
    "live_patches",
    summary="Lets a server report each hijack's state in its engine cores and workers.",
    reason="A client can call only methods that the engine core and the workers already have.",
    retire_when="vLLM lets a plugin register engine utilities.",
    dispensable=True,
)


@hijack.adds(shared.WORKER, name="hijack_states")
def on_worker(self: Worker) -> dict[str, Any]:
    engine = self.parallel_config.data_parallel_index
    return hijacks.report(f"engine {engine}, worker {self.rank}")


@hijack.adds(shared.CORE, name="hijack_states")
def on_core(self: EngineCore) -> list[dict[str, Any]]:
    own = hijacks.report(f"engine {self.vllm_config.parallel_config.data_parallel_index}")
    return [own, *self.collective_rpc("hijack_states")]
