"""Refuses to embed token ids that the model's own tokenizer cannot have made."""

from vllm.exceptions import VLLMValidationError

from hw_plugin.config.vllm_types import TokenizerLike

# Of a long input, only so many ids are tokenized again. The last few of those are not compared,
# since the cut may fall within a word or a character.
_SAMPLE, _MARGIN = 256, 16
# Without special tokens to go by, fewer foreign ids than this may split alike by chance.
_FEWEST = 256


def given_ids(request: object) -> list[list[int]]:
    """Returns the inputs if they are token ids, unless `add_special_tokens` is false."""
    inputs = getattr(request, "input", None)
    if not (isinstance(inputs, list) and inputs):
        return []
    inputs = [inputs] if isinstance(inputs[0], int) else inputs
    are_ids = all(isinstance(each, list) and each and isinstance(each[0], int) for each in inputs)
    return inputs if are_ids and getattr(request, "add_special_tokens", None) is not False else []


def _special_tokens(tokenizer: TokenizerLike) -> tuple[list[int], list[int]]:
    """Returns the ids that the tokenizer puts before any text, and those that it puts after."""
    bare, whole = (tokenizer.encode("a", add_special_tokens=added) for added in (False, True))
    start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def _problem(
    ids: list[int], tokenizer: TokenizerLike, before: list[int], after: list[int]
) -> str | None:
    if min(ids) < 0 or max(ids) > tokenizer.max_token_id:
        return "some are outside its vocabulary"
    end = len(ids) - len(after)
    if ids[: len(before)] != before or ids[end:] != after:
        return "they lack its special tokens"
    if before and after:  # Another tokenizer is most unlikely to give both.
        return None
    sample = ids[len(before) : end][:_SAMPLE]
    text, compared = tokenizer.decode(sample, skip_special_tokens=False), _SAMPLE - _MARGIN
    # Some tokenizers drop a text's first space when they decode it.
    again = (tokenizer.encode(each, add_special_tokens=False) for each in (text, f" {text}"))
    if any(each[:compared] == sample[:compared] for each in again):
        return None
    return "it would split their text differently"


def _refusal(cause: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"{cause}. Send text. With LangChain's OpenAIEmbeddings, pass "
        "check_embedding_ctx_length=False. To embed ids just as they are, set "
        "add_special_tokens to false.",
        parameter="input",
    )


def check(inputs: list[list[int]], tokenizer: TokenizerLike) -> None:
    special = _special_tokens(tokenizer)
    for index, ids in enumerate(inputs):
        if problem := _problem(ids, tokenizer, *special):
            raise _refusal(
                f"The token ids at index {index} are not from this model's tokenizer: {problem}"
            )
    if not any(special) and 0 < sum(map(len, inputs)) < _FEWEST:
        raise _refusal(
            f"This model's tokenizer adds no special tokens, so fewer than {_FEWEST} token ids "
            "cannot be told from another tokenizer's"
        )
