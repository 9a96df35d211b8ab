from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import ProcessorInputs, TokensPrompt

hijack = Hijack(
    "media_uuids",
    summary="Knows media by their content. A `uuid` alone finds only what was sent under the same "
    "`cache_salt`.",
    reason="vLLM takes a `uuid` for the content, so a client can read or replace another's image.",
    retire_when="vLLM hashes the media that a request holds, and keeps uuids apart by salt.",
)
_RENDERER = "vllm.renderers.base:BaseRenderer"
_SIGNATURE = "(self, prompt, *, skip_mm_cache=...)"


@hijack.around(f"{_RENDERER}._process_tokens_async", signature=f"async {_SIGNATURE}")
@hijack.around(f"{_RENDERER}._process_tokens", signature=_SIGNATURE)
def process(proceed: Proceed, *, prompt: TokensPrompt) -> object:
    from hw_plugin.features.media import media_names

    return proceed(prompt=media_names.within_salt(prompt))


@hijack.around(
    "vllm.multimodal.processing.inputs:ProcessorInputs.get_mm_hashes",
    signature="(self, model_id, hash_algorithm)",
)
def get_hashes(proceed: Proceed, inputs: ProcessorInputs) -> object:
    from hw_plugin.features.media import media_names

    return media_names.hashes_of_content(inputs, proceed)
