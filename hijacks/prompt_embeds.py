from hijacks import _clients
from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "prompt_embeds",
    summary="Lets --enable-prompt-embeds through to our model runner, which takes them.",
    reason="vLLM refuses prompt embeddings on its CPU runner.",
    retire_when="vLLM's CPU runner takes prompt embeddings.",
)


@hijack.around(_clients.UNSUPPORTED, signature="(self)")
def unsupported_features(proceed: Proceed) -> list[str]:
    return [feature for feature in proceed() if feature != "prompt embeddings"]
