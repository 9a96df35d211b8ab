"""The tokens that llama.cpp treats specially. It knows many by their text, whatever their type."""

import re

from hw_plugin.formats.gguf.container import File

_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "</s>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *(
        "<|return|>",
        "<|call|>",
        "<|flush|>",
        "<|calls|>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    ),
}
# A model for code ends its answer by starting another file. Each key has these usual texts.
_FILE_MARKS = {
    "fim_pad": {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"},
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>"},
}
# For a file that leaves out these keys, by its kind of tokenizer.
_DEFAULTS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}


def _tokens(file: File) -> list[str]:
    return file.get("tokenizer.ggml.tokens", [])


def number(file: File, key: str) -> int | None:
    default = _DEFAULTS.get(file.get("tokenizer.ggml.model", ""), {}).get(key, -1)
    found = file.get(f"tokenizer.ggml.{key}_token_id", default)
    return found if 0 <= found < len(_tokens(file)) else None


def controls(file: File) -> list[int]:
    """Returns the ids of the stop tokens known by their text, which never appear in an answer."""
    unnamed = (texts for key, texts in _FILE_MARKS.items() if number(file, key) is None)
    wanted = _ENDS.union(*unnamed)
    found = {text: n for n, text in enumerate(_tokens(file)) if text in wanted}
    if found.keys() >= {"<|return|>", "<|call|>"} or found.keys() >= {"<|calls|>", "<|flush|>"}:
        found.pop("<|end|>", None)  # There it ends one message of several.
    if "<|tool_response>" in found:
        found.pop("</s>", None)  # In Gemma 4 it is a tag of HTML.
    return [*found.values()]


def ends_of_text(file: File) -> list[int]:
    named = [number(file, key) for key in ("eos", "eot", "eom", *_FILE_MARKS)]
    listed = file.get("tokenizer.ggml.eos_token_ids", [])  # Ollama's.
    return [*dict.fromkeys(n for n in (*named, *listed, *controls(file)) if n is not None)]


def suppressed(file: File, vocabulary_size: int) -> list[int]:
    return [n for n in file.get("tokenizer.ggml.suppress_tokens", []) if 0 <= n < vocabulary_size]


def strips_what_follows(file: File, token: str) -> bool:
    """Tells whether a token drops the whitespace after it. Phi-3's do, and no key says so."""
    is_phi3 = re.search("phi-?3", file.get("general.name", ""), re.IGNORECASE)
    return bool(is_phi3) and token not in ("<unk>", "<s>", "<|endoftext|>")
