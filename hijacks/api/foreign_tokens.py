import asyncio

from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import PoolingServeContext, ServingEmbedding

hijack = Hijack(
    "foreign_tokens",
    summary="Refuses with 400 to embed token ids that the model's tokenizer cannot have made.",
    reason="LangChain's `OpenAIEmbeddings` sends OpenAI's token ids, and vLLM embeds them as if "
    "they were the model's own.",
    retire_when="vLLM checks token ids against the tokenizer.",
)
_SERVING = "vllm.entrypoints.pooling.embed.serving:ServingEmbedding"
hijack.relies_on(f"{_SERVING}._executor")


@hijack.around(f"{_SERVING}._preprocessing", signature="async (self, io_processor, ctx)")
async def preprocess(
    proceed: Proceed, serving: ServingEmbedding, *, ctx: PoolingServeContext
) -> object:
    from hw_plugin.features.embeddings import foreign_tokens

    tokenizer = serving.renderer.tokenizer
    if (inputs := foreign_tokens.given_ids(ctx.request)) and tokenizer is not None:
        await asyncio.wrap_future(serving._executor.submit(foreign_tokens.check, inputs, tokenizer))
    return await proceed()
