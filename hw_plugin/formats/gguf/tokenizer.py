"""Builds the tokenizer that a GGUF file describes."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters
from transformers import PreTrainedTokenizerFast

from hw_plugin.formats.gguf import chat_templates, special_tokens, splitting
from hw_plugin.formats.gguf.container import File, refuse_file

_SPACE = "▁"
_REMEDY = "Pass --tokenizer with the original model's name"

# The key that names the pre-tokenizer.
PRE = "tokenizer.ggml.pre"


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
    name = _key(file, "pre", "") or "default"
    if name not in splitting.PATTERNS:
        refuse_file(file.path, f"its way of splitting text, {name}, is unknown", _REMEDY)
    whole_words = name in splitting.WHOLE_WORDS
    core = Tokenizer(models.BPE(vocabulary, _merges(file), ignore_merges=whole_words))
    if _key(file, "normalizer.nfc", name in splitting.COMPOSED):
        core.normalizer = normalizers.NFC()
    splits = [splitters.Split(Regex(pattern), "isolated") for pattern in splitting.PATTERNS[name]]
    to_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer, core.decoder = splitters.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return core


def _implied_merges(file: File, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Returns BPE merges that imitate SentencePiece, which joins the best-scoring pair first."""
    scores, types = _key(file, "scores", None) or [0] * len(_types(file)), _types(file)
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


def _adds_start(file: File) -> bool:
    model = _key(file, "model")
    usual = model == "llama" or _key(file, "pre", "") in splitting.STARTED
    # llama.cpp adds Gemma 4's whatever the file says, because early files were wrong.
    return model in ("bert", "gemma4") or _key(file, "add_bos_token", usual)


def _around_text(file: File, named: dict[str, str], core: Tokenizer) -> processors.PostProcessor:
    is_encoder = file.architecture in ("bert", "nomic-bert")
    starts, ends = is_encoder or _adds_start(file), is_encoder or _key(file, "add_eos_token", False)
    first = [named["bos_token"]] if starts and "bos_token" in named else []
    last = [named.get("sep_token") or named["eos_token"]] if ends else []
    second = ["$B:1", *(f"{token}:1" for token in last)]
    if is_encoder and _key(file, "model") != "bert":  # RoBERTa's, which has one type of token.
        second = [*last, "$B", *last]
    return processors.TemplateProcessing(
        single=[*first, "$A", *last],
        pair=[*first, "$A", *last, *second],
        special_tokens=[(token, core.token_to_id(token)) for token in {*first, *last}],
    )


def _added_tokens(file: File, core: Tokenizer) -> list[AddedToken]:
    """Returns the tokens that are matched before a text is split, and are never merged."""
    added = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    kinds = dict(enumerate(_types(file)))
    kinds |= dict.fromkeys(special_tokens.controls(file), TokenType.CONTROL)
    return [
        AddedToken(
            text,
            normalized=False,
            special=added[kind],
            rstrip=special_tokens.strips_what_follows(file, text),
        )
        for number, kind in kinds.items()
        if kind in added and (text := core.id_to_token(number))
    ]


def build(file: File, **options: object) -> PreTrainedTokenizerFast:
    """Builds the file's tokenizer. `options` go to transformers' PreTrainedTokenizerFast."""
    if (model := _key(file, "model")) not in _MODELS:
        refuse_file(file.path, f"its kind of tokenizer, {model}, is unknown", _REMEDY)
    tokens = _key(file, "tokens")
    core = _MODELS[model](file, {token: number for number, token in enumerate(tokens)})
    core.add_tokens(_added_tokens(file, core))
    keys = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
    numbers = {f"{name}_token": special_tokens.number(file, key) for name, key in keys.items()}
    if model == "bert":
        numbers |= {"bos_token": core.token_to_id("[CLS]"), "sep_token": core.token_to_id("[SEP]")}
    named = {name: str(core.id_to_token(n)) for name, n in numbers.items() if n is not None}
    core.post_processor = _around_text(file, named, core)
    start = named.get("bos_token", "") if _adds_start(file) else ""
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=chat_templates.of(file, start),
        clean_up_tokenization_spaces=False,
        **named | options,
    )
