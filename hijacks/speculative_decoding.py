from hijacks import _clients
from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "speculative_decoding",
    summary="Lets --speculative-config through to our model runner, which drafts and verifies.",
    reason="vLLM refuses speculative decoding on its CPU runner.",
    retire_when="vLLM's CPU runner speculates, or lets a subclass say that it does.",
)


@hijack.around(_clients.UNSUPPORTED, signature="(self)")
def unsupported_features(proceed: Proceed) -> list[str]:
    return [feature for feature in proceed() if feature != "speculative decoding"]
