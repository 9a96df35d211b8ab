"""A token classifier's rows of numbers, as each token's label and place in the text."""

from collections.abc import Sequence
from typing import Any

from vllm.renderers.inputs.preprocess import prompt_to_seq

from hw_plugin.config.vllm_types import PoolingRequestOutput

Span = tuple[int, int] | tuple[None, None]
_NOWHERE = None, None


def _shared_start(a: list[int], b: list[int]) -> int:
    unlike = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unlike, min(len(a), len(b)))


def _spans(ids: list[int], encoded: Any) -> list[Span]:
    """Returns each token's character span. `ids` are those of `encoded`, perhaps truncated."""
    whole, pairs = encoded["input_ids"], encoded["offset_mapping"]
    spans: list[Span] = [(start, end) if end > start else _NOWHERE for start, end in pairs]
    head, tail = (_shared_start(ids[::step], whole[::step]) for step in (1, -1))
    # The end that was kept is the one that matches for longer.
    if head >= tail:
        tail = min(tail, len(ids) - head)
    else:
        head = min(head, len(ids) - tail)
    return [*spans[:head], *[_NOWHERE] * (len(ids) - head - tail), *spans[len(spans) - tail :]]


def _places(tokenizer: Any, prompt: object, ids: list[int]) -> list[Span]:
    text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
    if not isinstance(text, str):
        return [_NOWHERE] * len(ids)
    # The request may have asked for no special tokens.
    ways = (
        tokenizer(text, return_offsets_mapping=True, add_special_tokens=x) for x in (True, False)
    )
    return min((_spans(ids, encoded) for encoded in ways), key=lambda spans: spans.count(_NOWHERE))


def describe(
    renderer: Any, prompts: Any, outputs: Sequence[PoolingRequestOutput]
) -> list[list[dict[str, object]]]:
    """Returns each prompt's labelled tokens, or [] if the outputs are not labels' scores."""
    labels, tokenizer = renderer.model_config.hf_config.id2label, renderer.tokenizer
    # A masked language model scores its vocabulary, and a step pooler only some of the tokens.
    if not getattr(tokenizer, "is_fast", False) or any(
        each.outputs.data.shape != (len(each.prompt_token_ids), len(labels)) for each in outputs
    ):
        return []
    found = []
    for prompt, output in zip(prompt_to_seq(prompts), outputs, strict=True):
        ids, (scores, best) = [*output.prompt_token_ids], output.outputs.data.max(1)
        columns = tokenizer.convert_ids_to_tokens(ids), best.tolist(), scores.tolist()
        found.append(
            [
                {"token": token, "label": labels[label], "score": score, "start": start, "end": end}
                for token, label, score, (start, end) in zip(
                    *columns, _places(tokenizer, prompt, ids), strict=True
                )
            ]
        )
    return found
