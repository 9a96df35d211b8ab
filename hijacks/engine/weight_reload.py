from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "weight_reload",
    summary="Empties the prefix and encoder caches when `reload_weights` is called.",
    reason="vLLM passes that call to the workers and tells the scheduler nothing, so the new "
    "weights would attend to the old ones' KV.",
    retire_when="vLLM's engine resets its caches when its weights change.",
)
hijack.relies_on(f"{shared.CORE}._reset_caches")
hijack.joins(shared.reloading)
