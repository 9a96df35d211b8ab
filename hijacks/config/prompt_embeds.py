from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "prompt_embeds",
    summary="Lets --enable-prompt-embeds through to our model runner, which takes them.",
    reason="vLLM refuses prompt embeddings on its CPU runner.",
    retire_when="vLLM's CPU runner takes prompt embeddings.",
    dispensable=True,
)
hijack.joins(shared.unsupported_features)
