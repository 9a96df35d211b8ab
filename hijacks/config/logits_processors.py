from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "logits_processors",
    summary="Lets --logits-processors through to our model runner, which applies them.",
    reason="vLLM refuses custom logits processors on its CPU runner.",
    retire_when="vLLM's CPU runner applies custom logits processors.",
    dispensable=True,
)
hijack.joins(shared.unsupported_features)
