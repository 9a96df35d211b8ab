"""Makes a reranker's pairs as sentence-transformers' CrossEncoder does."""

import copy
import json
from typing import Any, cast

import wrapt
from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor
from vllm.entrypoints.pooling.scoring.io_processor import CrossEncoderIOProcessor

from hw_plugin.config.subclassing import extend
from hw_plugin.features.sentence_transformers import settings
from hw_plugin.features.sentence_transformers.settings import Json, Saved
from hw_plugin.features.sentence_transformers.truncation import restore_ending


class _KeepingEmptyTexts(wrapt.ObjectProxy):
    """Encodes a pair as a batch. Otherwise a tokenizer omits an empty text's separator."""

    def __call__(self, text: str, text_pair: str | None = None, **options: object) -> object:
        if text_pair is None:
            return self.__wrapped__(text, **options)
        batch = self.__wrapped__([text], [text_pair], **options)
        return {name: values[0] for name, values in batch.items()}


class _Reranker(CrossEncoderIOProcessor):
    def get_score_prompt(self, data_1: object, data_2: object, **options: Any) -> Any:  # type: ignore[override]
        processor: Any = self
        if data_2 == "":
            processor = copy.copy(self)  # Other threads are using this one.
            processor.tokenizer = _KeepingEmptyTexts(self.tokenizer)
        return super(_Reranker, processor).get_score_prompt(data_1, data_2, **options)  # type: ignore[arg-type]


class _SavedReranker(_Reranker):
    saved: Saved

    def _get_saved_chat_template(self) -> tuple[str | None, Json]:
        (template, options), saved = super()._get_saved_chat_template(), self.saved
        if saved.chat_options is None:
            return template, options
        if not template:  # vLLM reads it only for a model that is one module.
            template, options = cast(Any, self.tokenizer).get_chat_template(), saved.chat_options
        if saved.default_prompt:
            system = json.dumps([saved.message("system", saved.default_prompt)], ensure_ascii=False)
            template = f"{{% set messages = {system} + messages %}}{template}"
        return template, options

    def get_score_prompt(self, data_1: object, data_2: object, **options: Any) -> Any:  # type: ignore[override]
        make = super().get_score_prompt
        if self.saved.chat_options is None:
            query = self.saved.default_prompt + data_1 if isinstance(data_1, str) else data_1
            return make(query, data_2, **options)
        if options.get("chat_template"):  # The user's own.
            return make(data_1, data_2, **options)

        def with_encoding(changes: Json) -> Json:
            return options | {"encode_kwargs": changes | {"add_special_tokens": False}}

        text, prompt = make(data_1, data_2, **with_encoding(options["encode_kwargs"]))
        tokens, whole = prompt["prompt_token_ids"], with_encoding({})
        if len(tokens) == options["encode_kwargs"].get("max_length") and self.saved.keeps_ending:
            restore_ending(tokens, lambda x: make("a", x, **whole)[1]["prompt_token_ids"])
        return text, prompt


def attach(processor: PoolingIOProcessor) -> None:
    """Extends vLLM's IO processor, before its own constructor reads the saved template."""
    saved = settings.of(processor.model_config)
    # A generator that scores has its instruction in its template.
    if saved and saved.is_reranker and saved.config_of("LogitScore") is None:
        extend(processor, _SavedReranker).saved = saved
    else:
        extend(processor, _Reranker)
