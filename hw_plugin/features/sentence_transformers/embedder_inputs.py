"""Gives an embedder's texts their saved prompt and chat template, and scores as it was saved to."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor
from vllm.exceptions import VLLMValidationError

from hw_plugin.config.subclassing import extend
from hw_plugin.features.sentence_transformers import settings
from hw_plugin.features.sentence_transformers.pooling import SKIPPED
from hw_plugin.features.sentence_transformers.settings import Json, Saved
from hw_plugin.features.sentence_transformers.truncation import restore_ending

_SIMILARITIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dot": torch.dot,
    "euclidean": lambda a, b: -torch.dist(a, b),
    "manhattan": lambda a, b: -torch.dist(a, b, 1),
}
_NAME = "saved_prompt_name"  # Our key in the parameters that vLLM renders one input with.


def _is_text(source: Json) -> bool:
    return "prompt" in source and not ("prompt_token_ids" in source or "multi_modal_data" in source)


class _Embedder(PoolingIOProcessor):
    saved: Saved

    def _named(
        self, inputs: Iterable[Json], queries: int | None, name: str | None
    ) -> Iterator[Json]:
        """Tags each input with its prompt's name. In scoring, queries come before documents."""
        for index, given in enumerate(inputs):
            role = name if queries is None else "query" if index < queries else "document"
            yield given | {_NAME: role}

    def get_request_factory_online(self, ctx: Any) -> Any:
        request, prompts = ctx.request, self.saved.prompts
        name = getattr(request, "input_type", None)
        if isinstance(name, str) and name in prompts:
            # On Cohere's route vLLM would add the prompt too, in any chat template that it finds.
            ctx.request = request.model_copy(update={"input_type": None})
        elif name is not None and any(prompts.values()):
            message = f"input_type must be one of this model's prompts: {', '.join(prompts)}."
            raise VLLMValidationError(message, parameter="input_type")
        else:
            name = None
        inputs: Any = super().get_request_factory_online(ctx)
        ctx.request = request
        return [*self._named(inputs, ctx.n_queries, name)]

    def get_request_factory_offline(self, ctx: Any) -> Any:
        inputs, count = super().get_request_factory_offline(ctx)
        queries = len(ctx.scoring_data.data_1) if hasattr(ctx, "scoring_data") else None
        return lambda: self._named(inputs(), queries, None), count  # type: ignore[arg-type]

    def _as_chat(self, prompt: str, text: str) -> str:
        system = [self.saved.message("system", prompt)] if prompt else []
        messages = [*system, self.saved.message("user", text)]
        tokenizer: Any = self.renderer.get_tokenizer()
        options = self.saved.chat_options or {}
        return tokenizer.apply_chat_template(messages, **options | {"tokenize": False})

    def _render_chat(self, given: Any, prompt: str) -> Any:
        source, limits = given["prompts"], given["tok_params"]
        given["prompts"] = source | {"prompt": self._as_chat(prompt, source["prompt"])}
        given["tok_params"] = dataclasses.replace(limits, add_special_tokens=False)
        rendered: Any = super().render(given)
        tokens = rendered["prompts"]["prompt_token_ids"]
        is_cut = len(tokens) in (limits.truncate_prompt_tokens, limits.max_input_tokens)
        if is_cut and self.saved.keeps_ending:
            encode = functools.partial(
                self.renderer.get_tokenizer().encode, add_special_tokens=False
            )
            restore_ending(tokens, lambda text: encode(self._as_chat(prompt, text)))
        return rendered

    def _render_plain(self, given: Any, prompt: str) -> Any:
        if prompt and self.saved.skips_prompt:
            tokenizer, params = self.renderer.get_tokenizer(), given["params"].clone()
            ids = tokenizer.encode(prompt.lower() if given["tok_params"].do_lower_case else prompt)
            length = len(ids) - (ids[-1] in tokenizer.all_special_ids)
            params.extra_kwargs = (params.extra_kwargs or {}) | {SKIPPED: length}
            given["params"] = params
        given["prompts"] = given["prompts"] | {"prompt": prompt + given["prompts"]["prompt"]}
        return super().render(given)

    def render(self, render_params: Any) -> Any:
        given, saved = render_params.copy(), self.saved
        name, limits = given.pop(_NAME), given["tok_params"]
        prompt = saved.default_prompt if name is None else saved.prompts.get(name, "")
        length = saved.transformer.get(f"{name}_length")
        if length and limits.truncate_prompt_tokens in (None, -1):
            length = min(length, limits.max_input_tokens or length)
            given["tok_params"] = dataclasses.replace(limits, truncate_prompt_tokens=length)
        # Token ids are a whole input already, and a text with images has its own layout.
        if isinstance(source := given.get("prompts"), dict) and _is_text(source):
            as_saved = self._render_plain if saved.chat_options is None else self._render_chat
            return as_saved(given, prompt)
        if prompt and (messages := given.get("conversations")) and messages[0]["role"] != "system":
            given["conversations"] = [{"role": "system", "content": prompt}, *messages]
        return super().render(given)


class _Scorer(PoolingIOProcessor):
    similarity: Callable[[Tensor, Tensor], Tensor]

    def _post_process(self, outputs: list[Any], n_queries: int) -> list[Any]:
        scores = super()._post_process(outputs, n_queries)  # type: ignore[misc]
        for index, score in enumerate(scores):
            pair = outputs[index % n_queries], outputs[n_queries + index]
            if score.error is None:
                score.outputs = self.similarity(*(each.outputs.data.float() for each in pair))
        return scores


def attach(processor: PoolingIOProcessor) -> None:
    """Extends one of vLLM's IO processors, if it embeds and the model has such settings."""
    saved = settings.of(processor.model_config)
    if not saved or getattr(processor, "name", None) not in ("embed", "bi-encoder"):
        return
    lengths = map(saved.transformer.get, ("query_length", "document_length"))
    if any(saved.prompts.values()) or saved.chat_options is not None or any(lengths):
        extend(processor, _Embedder).saved = saved
    similarity = _SIMILARITIES.get(saved.options.get("similarity_fn_name", ""))
    if similarity and processor.name == "bi-encoder":
        extend(processor, _Scorer).similarity = similarity
