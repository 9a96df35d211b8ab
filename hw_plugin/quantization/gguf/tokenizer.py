"""Builds the tokenizer that a GGUF file describes."""

from __future__ import annotations

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters
from transformers import PreTrainedTokenizerFast

from hw_plugin.quantization.gguf.container import File, refuse_file

_SPACE = "▁"
_REMEDY = "Pass --tokenizer with the original model's name"

# A file only names the patterns by which its text is cut into words before merging.
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _words(digits: str, letters: str = r"\p{L}") -> list[str]:
    return [rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"]


def _cased_words(digits: str, ending: str = "") -> list[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return [rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"]


_PATTERNS = {
    "gpt-2 phi-2 roberta-bpe olmo mpt jina-v2-code granite-docling modern-bert": [_GPT2],
    "smollm starcoder refact command-r": [r"\p{N}", _GPT2],
    "llama3 llama-v3 llama-bpe falcon3 dbrx smaug-bpe glm4": _words(r"\p{N}{1,3}"),
    "qwen2 deepseek-r1-qwen stablelm2": _words(r"\p{N}"),
    "qwen35": _words(r"\p{N}", r"\p{L}\p{M}"),
    "tekken pixtral": _cased_words(r"\p{N}"),
    "gpt-4o llama4": _cased_words(r"\p{N}{1,3}", f"{_ENDINGS}?"),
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
# These take a word that is in the vocabulary whole, and start a text with their first token.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
_COMPOSED = ("qwen2", "qwen35", "deepseek-r1-qwen")
# A file often names only one of the tokens that end an answer.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<end_of_utterance>", "<|return|>", "<|call|>"),
)


def _key(file: File, name: str, *default: object) -> Any:
    return file.get(f"tokenizer.ggml.{name}", *default)


def _types(file: File) -> list[TokenType]:
    return _key(file, "token_type", None) or [TokenType.NORMAL] * len(_key(file, "tokens"))


def _merges(file: File) -> list[tuple[str, str]]:
    # A file leaves out an empty list, which only a tokenizer of single bytes can have.
    tokens = zip(_key(file, "tokens"), _types(file), strict=True)
    has_words = any(len(token) > 1 and kind == TokenType.NORMAL for token, kind in tokens)
    merges = _key(file, "merges") if has_words else []
    return [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in merges]


def _byte_level(file: File, vocabulary: dict[str, int]) -> Tokenizer:
    name = _key(file, "pre", "unnamed")
    if name not in PATTERNS:
        refuse_file(file.path, f"its way of splitting text, {name}, is unknown", _REMEDY)
    whole_words = name in (*_WHOLE_WORDS, "gpt-4o", "llama4", "glm4")
    core = Tokenizer(models.BPE(vocabulary, _merges(file), ignore_merges=whole_words))
    if _key(file, "normalizer.nfc", name in _COMPOSED):
        core.normalizer = normalizers.NFC()
    splits = [splitters.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    to_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer, core.decoder = splitters.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return core


def _implied_merges(file: File, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token of the best score."""
    scores, types = _key(file, "scores"), _types(file)
    words = [token for token, number in vocabulary.items() if types[number] == TokenType.NORMAL]
    words.sort(key=lambda token: -scores[vocabulary[token]])
    halves = ((word[:at], word[at:]) for word in words for at in range(1, len(word)))
    return [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]


def _sentencepiece(file: File, vocabulary: dict[str, int]) -> Tokenizer:
    is_gemma4 = _key(file, "model") == "gemma4"
    merges = _merges(file) if is_gemma4 else _implied_merges(file, vocabulary)
    unknown = "<unk>" if "<unk>" in vocabulary else None
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.normalizer = normalizers.Replace(" ", _SPACE)
    if _key(file, "add_space_prefix", not is_gemma4):
        steps.append(decoders.Strip(" ", left=1))
        if scheme := _key(file, "metaspace.prepend_scheme", None):
            core.pre_tokenizer = splitters.Metaspace(prepend_scheme=scheme, split=False)
        else:
            core.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), core.normalizer])
    core.decoder = decoders.Sequence(steps)
    return core


def _wordpiece(file: File, vocabulary: dict[str, int]) -> Tokenizer:
    # The file marks where a word starts, and BERT marks where one goes on.
    types = _types(file)
    pieces = {
        (f"##{token}".removeprefix(f"##{_SPACE}") if types[n] != TokenType.CONTROL else token): n
        for token, n in vocabulary.items()
    }
    core = Tokenizer(models.WordPiece(pieces, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer(
        lowercase=_key(file, "normalizer.lowercase", True),
        strip_accents=_key(file, "normalizer.strip_accents", None),
    )
    core.pre_tokenizer, core.decoder = splitters.BertPreTokenizer(), decoders.WordPiece()
    return core


def _unigram(file: File, vocabulary: dict[str, int]) -> Tokenizer:
    scored = [*zip(_key(file, "tokens"), _key(file, "scores"), strict=True)]
    core = Tokenizer(models.Unigram(scored, _key(file, "unknown_token_id", 3), False))
    if table := _key(file, "precompiled_charsmap", None):
        core.normalizer = normalizers.Precompiled(bytes(byte & 255 for byte in table))
    words = [splitters.WhitespaceSplit()] if _key(file, "remove_extra_whitespaces", False) else []
    core.pre_tokenizer = splitters.Sequence([*words, splitters.Metaspace()])
    core.decoder = decoders.Metaspace()
    return core


_MODELS = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _sentencepiece,
    "bert": _wordpiece,
    "t5": _unigram,
}


def _around_text(file: File, named: dict[str, str], core: Tokenizer) -> processors.PostProcessor:
    model, is_encoder = _key(file, "model"), file.architecture == "bert"
    usual = model == "llama" or _key(file, "pre", "") in _WHOLE_WORDS
    # Gemma 4's own tokenizer adds nothing, whatever the file says: its chat template does that.
    starts = is_encoder or (model != "gemma4" and _key(file, "add_bos_token", usual))
    ends = is_encoder or _key(file, "add_eos_token", False)
    first = [named["bos_token"]] if starts and "bos_token" in named else []
    last = [named.get("sep_token") or named["eos_token"]] if ends else []
    return processors.TemplateProcessing(
        single=[*first, "$A", *last],
        pair=[*first, "$A", *last, "$B:1", *(f"{token}:1" for token in last)],
        special_tokens=[(token, core.token_to_id(token)) for token in {*first, *last}],
    )


def build(file: File, **options: object) -> PreTrainedTokenizerFast:
    """`options` are for transformers."""
    if (model := _key(file, "model")) not in _MODELS:
        refuse_file(file.path, f"its kind of tokenizer, {model}, is unknown", _REMEDY)
    tokens, types = _key(file, "tokens"), _types(file)
    core = _MODELS[model](file, {token: number for number, token in enumerate(tokens)})
    added = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    core.add_tokens(
        [
            AddedToken(core.id_to_token(number), normalized=False, special=added[kind])
            for number, kind in enumerate(types)
            if kind in added and core.id_to_token(number)
        ]
    )
    keys = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
    numbers = {f"{name}_token": _key(file, f"{key}_token_id", -1) for name, key in keys.items()}
    if model == "bert":
        numbers |= {"bos_token": core.token_to_id("[CLS]"), "sep_token": core.token_to_id("[SEP]")}
    named = {name: str(core.id_to_token(n)) for name, n in numbers.items() if 0 <= n < len(tokens)}
    core.post_processor = _around_text(file, named, core)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=file.get("tokenizer.chat_template", None),
        clean_up_tokenization_spaces=False,
        **named | options,
    )


def ends_of_text(file: File) -> list[int]:
    tokens, types = _key(file, "tokens", []), _key(file, "token_type", [])
    controls = {t: n for n, t in enumerate(tokens[: len(types)]) if types[n] == TokenType.CONTROL}
    if "<|return|>" in controls:
        controls.pop("<|end|>", None)  # In gpt-oss it ends one message of several.
    named = (_key(file, f"{name}_token_id", None) for name in ("eos", "eot", "eom"))
    return [*dict.fromkeys(n for n in (*named, *map(controls.get, _ENDS)) if n is not None)]
