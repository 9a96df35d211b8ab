"""Reads the files that sentence-transformers saves beside a model."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from hw_plugin.config.features import refuse
from hw_plugin.config.settings import HIJACK_PREFIX, hijack_is_on
from hw_plugin.config.vllm_types import ModelConfig

HIJACK = "sentence_transformers"
Json = dict[str, Any]

# The modes that vLLM has. It runs the others without chunks or a prefix cache, as it does MEAN.
_VLLM_MODES: dict[tuple[str, ...], str] = {
    ("cls",): "CLS",
    ("mean",): "MEAN",
    ("lasttoken",): "LAST",
}
# Older files have a flag for each mode. Several modes are concatenated in this order.
MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# The modules that we run. For each, the settings that we apply or that cannot change a result.
_KNOWN = {
    "Transformer": "max_seq_length|do_lower_case|transformer_task|module_output_name|unpad_inputs"
    r"|(query|document)_length|modality_config\..*|processing_kwargs\.chat_template\..*"
    r"|.*\.(padding|padding_side|pad_to_multiple_of|truncation|trust_remote_code)"
    r"|processing_kwargs\.text\.max_length|model_(kw)?args\.((torch_)?dtype|attn_implementation)",
    "Pooling": "(word_)?embedding_dimension|pooling_mode|include_prompt|"
    + "|".join(MODE_FLAGS.values()),
    "Dense": "(in|out)_features|bias|activation_function|use_residual|module_(in|out)put_name",
    "LayerNorm": "dimension",
    "Normalize": "module_(in|out)put_name",
    "Dropout": "dropout",
}


def refuse_parts(*parts: str) -> None:
    switch = f"{HIJACK_PREFIX}{HIJACK.upper()}=0"
    remedy = f"Choose a model without it, or set {switch} to ignore what vLLM does not read"
    refuse((True, f"{part} in a sentence-transformers model", remedy) for part in parts)


def _leaves(config: Json, prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key


class Module(NamedTuple):
    kind: str  # The class's name, with its package's if that is not sentence-transformers.
    folder: str
    config: Json

    def unknown(self) -> list[str]:
        """Names the module if we cannot run it, or else each of its settings that we cannot."""
        if self.kind not in _KNOWN:
            return [f"the module {self.kind}"]
        others = (key for key in _leaves(self.config) if not re.fullmatch(_KNOWN[self.kind], key))
        return [f"the setting {key} of the module {self.kind}" for key in others]


@dataclass(frozen=True)
class Saved:
    modules: list[Module]
    options: Json  # Those of the whole model, from config_sentence_transformers.json.

    def config_of(self, kind: str) -> Json | None:
        return next((module.config for module in self.modules if module.kind == kind), None)

    @property
    def transformer(self) -> Json:
        return self.config_of("Transformer") or {}

    @property
    def is_reranker(self) -> bool:
        return self.options.get("model_type") == "CrossEncoder"

    @property
    def prompts(self) -> dict[str, str]:
        saved = self.options.get("prompts") or {}
        return {name: text or "" for name, text in saved.items()}

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.options.get("default_prompt_name") or "", "")

    @property
    def chat_options(self) -> Json | None:
        """Returns the arguments of the chat template, or None if texts do not go through one."""
        if "message" not in self.transformer.get("modality_config", ()):
            return None
        return (self.transformer.get("processing_kwargs") or {}).get("chat_template") or {}

    @property
    def keeps_ending(self) -> bool:
        return (self.chat_options or {}).get("restore_suffix", True)

    def message(self, role: str, text: str) -> Json:
        """Returns a message in the form that the chat template takes."""
        is_flat = self.transformer["modality_config"]["message"].get("format") == "flat"
        return {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}

    @property
    def modes(self) -> tuple[str, ...]:
        if (pooling := self.config_of("Pooling")) is None:
            return ()
        flagged = [mode for mode, flag in MODE_FLAGS.items() if pooling.get(flag)]
        modes = pooling.get("pooling_mode") or flagged or "mean"
        return (modes,) if isinstance(modes, str) else tuple(modes)

    @property
    def skips_prompt(self) -> bool:
        """Whether pooling leaves out the tokens of a prompt."""
        pooling = self.config_of("Pooling") or {}
        return not pooling.get("include_prompt", True) and any(self.prompts.values())

    @property
    def vllm_mode(self) -> str | None:
        """Returns vLLM's name for the pooling, if vLLM has it."""
        is_last = self.modes == ("lasttoken",)
        return _VLLM_MODES.get(self.modes) if is_last or not self.skips_prompt else None

    @property
    def ends_normalized(self) -> bool:
        """Whether the last step is vLLM's normalization, which a request may switch off."""
        last, is_cut = self.modules[-1], self.options.get("truncate_dim")
        names = {*last.config.values()} if last.kind == "Normalize" else {"other"}
        return names <= {"sentence_embedding", None} and not is_cut


@functools.cache
def read(model: str, revision: str | None) -> Saved | None:
    """Returns a model's saved settings, or None if sentence-transformers did not save it."""
    from vllm.transformers_utils.config import get_sentence_transformers_module_file
    from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

    def load(name: str, folder: str = "") -> Any:
        path = get_sentence_transformers_module_file(model, folder, name)
        exists = file_or_path_exists(model, path, revision)
        return (exists and get_hf_file_to_dict(path, model, revision)) or {}

    def module(entry: Json) -> Module:
        kind, folder = re.sub(r"^sentence_transformers\..*\.", "", entry["type"]), entry["path"]
        name = "sentence_bert_config.json" if kind == "Transformer" else "config.json"
        return Module(kind, folder, load(name, folder) if kind in _KNOWN else {})

    listed = load("modules.json")
    entries = listed.get("modules") if isinstance(listed, dict) else listed
    if not entries:
        return None
    return Saved([*map(module, entries)], load("config_sentence_transformers.json"))


def of(model: ModelConfig) -> Saved | None:
    """Returns the settings that apply to this engine, if any do."""
    applies = model.runner_type == "pooling" and hijack_is_on(HIJACK)
    return read(model.model, model.revision) if applies else None


def pooling_defaults(model: str, revision: str | None) -> Json:
    """Returns the fields of vLLM's PoolerConfig, for those that the user has not set."""
    if not ((saved := read(model, revision)) and saved.modes):
        return {}
    activates = saved.is_reranker or saved.ends_normalized
    return {"seq_pooling_type": saved.vllm_mode or "MEAN", "use_activation": activates}


def configure(model: ModelConfig) -> None:
    """Applies the saved length, lower-casing and number of dimensions or labels."""
    from vllm.transformers_utils.config import try_get_tokenizer_config

    if not (saved := of(model)) or not (pooler := model.pooler_config):
        return
    transformer, text = saved.transformer, model.hf_config
    if transformer.get("do_lower_case"):
        model.encoder_config = (model.encoder_config or {}) | {"do_lower_case": True}
    if "modality_config" in transformer and model.original_max_model_len in (None, -1):
        # Files of this age keep max_seq_length as the tokenizer's limit.
        tokenizer = try_get_tokenizer_config(
            model.tokenizer, model.trust_remote_code, model.tokenizer_revision
        )
        given = (transformer.get("processing_kwargs") or {}).get("text") or {}
        limit = given.get("max_length") or (tokenizer or {}).get("model_max_length")
        model.max_model_len = min(model.max_model_len, int(limit or model.max_model_len))
    if saved.is_reranker and saved.modes:
        text.num_labels = model.embedding_size  # The width of its last Dense module.
    size = saved.options.get("truncate_dim")
    if size and size <= model.embedding_size and pooler.task in (None, "embed"):
        pooler.dimensions, text.is_matryoshka = pooler.dimensions or size, True
        if allowed := model.matryoshka_dimensions:
            text.matryoshka_dimensions = sorted({*allowed, size})
