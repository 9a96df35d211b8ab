"""The tokens that Whisper's decoder is given before it writes a transcript."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from vllm.exceptions import VLLMValidationError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from vllm.config import ModelConfig

# English-only checkpoints have fewer tokens. They list the languages, but never learned them.
_MULTILINGUAL_VOCABULARY = 51_865
# Only so much of a long text is tokenized. No run of tokens averages more characters than this.
_CHARACTERS_A_TOKEN = 64


class Prompts:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: ModelConfig) -> None:
        self._tokenizer = tokenizer
        self.is_multilingual = config.get_vocab_size() >= _MULTILINGUAL_VOCABULARY
        self.first, self.end = self._mark("startoftranscript"), self._mark("endoftext")
        self.first_time = self._mark("notimestamps") + 1
        self.no_speech = self._mark("notimestamps") - 1  # Its name differs between checkpoints.
        tokens = range(self.first + 1, self._mark("translate"))
        names = tokenizer.convert_ids_to_tokens([*tokens]) if self.is_multilingual else ["<|en|>"]
        self.languages = {name[2:-2]: token for name, token in zip(names, tokens, strict=False)}
        # Whisper was trained with earlier text in at most half of its positions.
        self._room = config.max_model_len // 2 - 1

    def _mark(self, name: str) -> int:
        return self._tokenizer.convert_tokens_to_ids(f"<|{name}|>")

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a text, in which even `<|endoftext|>` is only text."""
        parts = re.split(r"(?<=<\|)", text)
        pieces = self._tokenizer(parts, add_special_tokens=False, verbose=False)
        return [token for piece in pieces["input_ids"] for token in piece]

    def spoken(self, tokens: list[int]) -> list[int]:
        """Returns these tokens without marks and timestamps."""
        return [token for token in tokens if token < self.end]

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(self.spoken(tokens), clean_up_tokenization_spaces=False)

    def context(self, hotwords: str, prompt: str) -> list[int]:
        """Returns the earlier text to start from: all the hotwords, and the end of the prompt."""
        # Whisper would take an open list for the start of the sentence that it hears.
        hotwords = re.sub(r"(?<=\w)$", ".", hotwords.strip())
        most = self._room * _CHARACTERS_A_TOKEN
        kept, earlier = (
            self.encode(f" {text.strip()}"[-most:].rstrip()) for text in (hotwords, prompt)
        )
        if len(kept) > self._room:
            message = f"The hotwords are longer than the {self._room} tokens that Whisper can take."
            raise VLLMValidationError(message, parameter="hotwords")
        kept += earlier[max(0, len(kept) + len(earlier) - self._room) :]
        return [self._mark("startofprev"), *kept] if kept else []

    def start(self, language: str, task: str, with_times: bool = False) -> list[int]:
        """Returns the tokens that open a transcript."""
        settings = [self.languages[language], self._mark(task)] if self.is_multilingual else []
        return [
            self.first,
            *settings,
            self.first_time if with_times else self._mark("notimestamps"),
        ]
