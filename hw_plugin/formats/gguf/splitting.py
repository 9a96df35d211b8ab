"""The patterns by which text is cut into words before merging. A GGUF file only names them."""

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _words(digits: str, letters: str = r"\p{L}") -> list[str]:
    return [rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"]


def _cased_words(digits: str, ending: str = "", after_signs: str = r"\r\n/") -> list[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return [rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_BLANKS}"]


_PATTERNS = {
    "gpt-2 phi-2 roberta-bpe olmo mpt jina-v2-code granite-docling modern-bert": [_GPT2],
    "smollm starcoder refact command-r": [r"\p{N}", _GPT2],
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2": _words(r"\p{N}{1,3}"),
    "dbrx smaug-bpe glm4 glm5 chatglm-bpe": _words(r"\p{N}{1,3}"),
    "qwen2 deepseek-r1-qwen stablelm2": _words(r"\p{N}"),
    "qwen35": _words(r"\p{N}", r"\p{L}\p{M}"),
    "tekken pixtral": _cased_words(r"\p{N}"),
    "gpt-4o llama4 minimax-m2": _cased_words(r"\p{N}{1,3}", f"{_ENDINGS}?"),
    "tiny_aya": [r"\d{1,3}(?=(?:\d{3})*\b)", *_cased_words(r"\p{N}{1,3}", f"{_ENDINGS}?")],
    "kimi-k2": [r"\p{Han}+", *_cased_words(r"\p{N}{1,3}", f"{_ENDINGS}?", r"\r\n")],
    "bloom gpt3-finnish": [" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
    # For a file that names none.
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"],
    "deepseek-llm": [
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+\z",
        _CJK,
        r"\p{N}",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}",
    ],
}
PATTERNS = {name: patterns for names, patterns in _PATTERNS.items() for name in names.split()}
# These start a text with their first token, unless the file says otherwise.
STARTED = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "tekken", "pixtral")
# These take a word that is in the vocabulary whole.
WHOLE_WORDS = (*STARTED, "gpt-4o", "llama4", "glm4", "glm5")
COMPOSED = ("qwen2", "qwen35", "deepseek-r1-qwen")
