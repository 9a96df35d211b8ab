from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "fresh_seed",
    summary="Gives a server with no `--seed` a random one.",
    reason="vLLM's is 0, so requests with no `seed` get the same samples from every replica and "
    "after every restart.",
    retire_when="vLLM's servers draw a seed.",
)
hijack.joins(shared.flag_defaults)
