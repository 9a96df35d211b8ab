"""Checks of a request that need the engine's configuration, which vLLM's platform hook lacks."""

import functools
import json
import threading
from typing import Annotated

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from hw_plugin.features.fairness import grammar_cost

# Tokenizing takes about 200 bytes of memory for each character, before anything is truncated.
MAX_PROMPT_CHARACTERS = 1 << 21
CHARACTERS_PER_TOKEN = 16
# A grammar is checked on the API server's event loop.
MAX_GRAMMAR_CHARACTERS = 1 << 20

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Ranks = Annotated[int, msgspec.Meta(ge=1, le=4096)]


class _Prefilled(msgspec.Struct):
    """What a decoder's NIXL connector reads in kv_transfer_params, and trusts."""

    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    remote_block_ids: list[list[_Count] | _Count] | None = None
    tp_size: _Ranks = 1
    dcp_size: _Ranks = 1
    pp_size: _Ranks = 1
    remote_num_tokens: _Count | None = None
    remote_block_size: _Ranks | None = None
    remote_blocks_expiry_time: float | None = None
    remote_lease_extension: float | None = None
    remote_registration_generation: _Count = 0


def check_prompt_text(text: str, context_tokens: int | None) -> None:
    most = max(MAX_PROMPT_CHARACTERS, CHARACTERS_PER_TOKEN * (context_tokens or 0))
    if len(text) > most:
        raise VLLMValidationError(
            f"The prompt has {len(text)} characters, and the most allowed is {most}, with or "
            "without truncate_prompt_tokens.",
            parameter="prompt",
        )


def check_grammar(params: SamplingParams | PoolingParams) -> None:
    if wanted := isinstance(params, SamplingParams) and params.structured_outputs:
        parts = wanted.json, wanted.regex, wanted.choice, wanted.grammar, wanted.structural_tag
        if len(json.dumps(parts, ensure_ascii=False, default=str)) > MAX_GRAMMAR_CHARACTERS:
            raise VLLMValidationError(
                f"The structured output's definition is over {MAX_GRAMMAR_CHARACTERS} characters.",
                parameter="structured_outputs",
            )
        if grammar_cost.seconds(wanted) > grammar_cost.MOST_SECONDS:
            raise VLLMValidationError(
                "The structured output would take too long to compile. Use fewer optional "
                "properties in one object, fewer choices, or shorter repeats in its patterns.",
                parameter="structured_outputs",
            )


def _check_vocabulary(request: EngineCoreRequest, size: int) -> None:
    """Refuses token ids that the tokenizer knows but the model's vocabulary lacks."""
    prompt = request.prompt_token_ids or []
    if is_token := request.prompt_is_token_ids:  # Embeddings are given for the other positions.
        prompt = [token * flag for token, flag in zip(prompt, is_token, strict=False)]
    if request.mm_features and max(prompt, default=0) >= size:
        tokens = np.array(prompt)
        for item in request.mm_features:  # Placeholders are replaced, and so are never looked up.
            for start, last in item.mm_position.extract_embeds_range():
                tokens[start : last + 1] = 0
        prompt = tokens.tolist()
    words = (request.sampling_params and request.sampling_params.bad_words_token_ids) or ()
    for name, ids in (("prompt", prompt), *(("bad_words", word) for word in words)):
        if (token := max(ids, default=0)) >= size:
            raise VLLMValidationError(
                f"{name} holds token {token}, which the tokenizer knows and the model does not: "
                f"its vocabulary has {size} tokens.",
                parameter=name,
            )


def check_nixl(given: object, config: VllmConfig) -> None:
    connector = (config.kv_transfer_config and config.kv_transfer_config.kv_connector) or ""
    pulls = connector != "NixlPushConnector"
    if given is None or not connector.startswith("Nixl"):
        return
    if not isinstance(given, dict):
        problem = "it must be an object"
    elif not (given.get("do_remote_prefill") or given.get("remote_block_ids")):
        return
    else:
        try:
            blocks = msgspec.convert(given, _Prefilled).remote_block_ids
            if blocks if pulls else "tp_size" in given:
                return
            problem = f"it lacks {'remote_block_ids' if pulls else 'tp_size'}"
        except msgspec.ValidationError as error:
            problem = str(error)
    raise VLLMValidationError(
        f"kv_transfer_params is not what a prefiller returns: {problem}.",
        parameter="kv_transfer_params",
    )


def check_processed(request: EngineCoreRequest, config: VllmConfig) -> None:
    # Some embedders, such as Terratorch's, have no vocabulary.
    if size := config.model_config.get_vocab_size():
        _check_vocabulary(request, size)
    extra = request.sampling_params and request.sampling_params.extra_args
    check_nixl((extra or {}).get("kv_transfer_params"), config)


@functools.lru_cache(maxsize=64)
def _codec(thread: int) -> tuple[MsgpackEncoder, MsgpackDecoder]:
    """Returns a thread's own encoder and decoder, which are slow to make and not thread-safe."""
    return MsgpackEncoder(), MsgpackDecoder(EngineCoreRequest)


def check_travels(request: EngineCoreRequest) -> None:
    """Refuses a request that cannot be serialized for the engine and read back.

    One that fails to encode stays in the API server, and one that fails to decode ends the
    thread that reads the engine's input.
    """
    encoder, decoder = _codec(threading.get_ident())
    light = msgspec.structs.replace(request, prompt_token_ids=None, mm_features=None)
    try:
        decoder.decode(encoder.encode(light))
    except (OverflowError, TypeError, ValueError, RecursionError) as error:
        # ascii, because the error may quote text that cannot be encoded.
        message = f"The request holds a value that cannot be sent to the engine: {error!a}"
        raise VLLMValidationError(message) from error
