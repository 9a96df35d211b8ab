from hijacks import _clients
from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "logits_processors",
    summary="Lets --logits-processors through to our model runner, which applies them.",
    reason="vLLM refuses custom logits processors on its CPU runner.",
    retire_when="vLLM's CPU runner applies custom logits processors.",
)


@hijack.around(_clients.UNSUPPORTED, signature="(self)")
def unsupported_features(proceed: Proceed) -> list[str]:
    return [feature for feature in proceed() if feature != "custom logits processors"]
