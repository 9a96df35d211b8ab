"""Limits of vLLM's CPU runner and its connectors, checked as a request arrives.

The runner itself meets them in the middle of a step, where an exception ends the engine.
"""

import torch
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.cpu import logits_processors as runner

from hw_plugin.config.vllm_types import PoolingParams

# The model's own end-of-sequence tokens join the request's stop tokens after this check.
MAX_STOP_TOKENS = runner.MAX_NUM_STOP_TOKEN_IDS - 16
# The runner adds these to a prompt's length, in int32.
MAX_COUNT = 2**30
# They are tokenized on the API server's event loop. vLLM allows them 1,024 tokens in all.
MAX_BAD_WORD_CHARACTERS = 1 << 15
# The runner holds sampling options in float32.
_FLOAT32 = torch.finfo(torch.float32)


def _check_lmcache(options: object) -> None:
    """Refuses bad LMCache options, which LMCache would read unchecked in the scheduler."""
    for name, value in options.items() if isinstance(options, dict) else ():
        if name in ("disagg_spec", "ret_first_tok"):
            problem = "is for LMCache's prefill/decode mode, which does not run here"
        elif str(name).startswith("lmcache.") and not isinstance(value, str | int | float):
            problem = "must be a string or a number"
        else:
            continue
        raise VLLMValidationError(
            f"kv_transfer_params.{name} {problem}.", parameter="kv_transfer_params"
        )


def check(params: SamplingParams | PoolingParams) -> None:
    if not isinstance(params, SamplingParams):
        return
    _check_lmcache((params.extra_args or {}).get("kv_transfer_params"))
    stops = (params.stop_token_ids or ()) if params.min_tokens else ()
    for name, items, most in (
        ("logit_bias", params.logit_bias, runner.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("allowed_token_ids", params.allowed_token_ids, runner.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("stop_token_ids", stops, MAX_STOP_TOKENS),
    ):
        if (count := len(items or ())) > most:
            message = f"{name} has {count} entries, and the most allowed is {most}."
            raise VLLMValidationError(message, parameter=name)
    if sum(map(len, params.bad_words or ())) > MAX_BAD_WORD_CHARACTERS:
        message = f"bad_words may have {MAX_BAD_WORD_CHARACTERS} characters in all."
        raise VLLMValidationError(message, parameter="bad_words")
    for name, value, low, high in (
        # The n answers take consecutive seeds.
        ("seed", params.seed, -(2**63), 2**63 - params.n),
        ("top_k", params.top_k, -1, 2**64 - 1),
        ("repetition_penalty", params.repetition_penalty, _FLOAT32.tiny, _FLOAT32.max),
        ("temperature", params.temperature, 0, _FLOAT32.max),
        ("thinking_token_budget", params.thinking_token_budget, -1, MAX_COUNT),
        ("max_tokens", params.max_tokens, 0, MAX_COUNT),
        *(("stop_token_ids", token, 0, MAX_COUNT) for token in stops),
    ):
        if value is not None and not low <= value <= high:
            message = f"{name} must be from {low} to {high}."
            raise VLLMValidationError(message, parameter=name, value=value)
