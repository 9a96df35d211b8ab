"""The one identity under which a server shares KV and encoder outputs: its weights and settings.

LMCache, NIXL, the prompt cache and the encoder store all build their keys from it. What depends on
the request, such as its tokens and its adapter, is theirs to add.
"""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import TYPE_CHECKING, Any

from pydantic.fields import FieldInfo

from hw_plugin import logger
from hw_plugin.config.model import TRAILER_BYTES, halves_weights, has_eight_bits
from hw_plugin.connectors import weights_identity
from hw_plugin.connectors.identity_fields import SECTIONS, Reach, reach_of

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

    from hw_plugin.hooks.worker import Runner


Setting = tuple[str, Reach, object]

# The attribute of a worker's ModelConfig that holds the identity of what it has loaded.
_LOADED = "hw_plugin_identity"
# These say where a configuration came from.
_ORIGINS = "_name_or_path", "_commit_hash", "transformers_version"
# With these, a token's rotation does not depend on --max-model-len.
_FIXED_ROPES = "default", "linear", "llama3", "mrope", "proportional", "yarn", "deepseek_yarn"


@dataclasses.dataclass(frozen=True)
class Identity:
    weights: str
    settings: Mapping[str, tuple[Reach, object]]

    def that_change(self, reach: Reach) -> dict[str, object]:
        """Returns the settings whose reach is at least `reach`."""
        return {name: value for name, (own, value) in self.settings.items() if own >= reach}

    def digest(self, reach: Reach) -> str:
        text = json.dumps([self.weights, self.that_change(reach)], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]


def _unique() -> str:
    """Returns a name that no other server has, for something that cannot be identified."""
    return uuid.uuid4().hex


def _plain(value: Any) -> object:
    """Returns a copy that JSON can hold, and that is the same in every process."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if key not in _ORIGINS}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return _unique() if callable(value) else repr(value)


def _default(field: dataclasses.Field[Any]) -> object:
    if isinstance(field.default, FieldInfo):
        return field.default.get_default(call_default_factory=True)
    return field.default_factory() if callable(field.default_factory) else field.default


def _fields(section: Any, prefix: str = "") -> Iterator[Setting]:
    """Yields the fields that affect the identity and are not at their defaults."""
    for field in dataclasses.fields(section) if section else ():
        path, value = prefix + field.name, getattr(section, field.name, None)
        if path in SECTIONS:
            yield from _fields(value, f"{path}.")
        elif (reach := reach_of(path)) and value != _default(field):
            yield path, reach, value


def _ropes(value: object) -> Iterator[dict[str, Any]]:
    """Yields each set of rotary parameters in a configuration. Each kind of layer may have one."""
    if isinstance(value, dict):
        if "rope_type" in value or "long_factor" in value:
            yield value
        for each in value.values():
            yield from _ropes(each)


def _context(model: ModelConfig) -> Iterator[object]:
    """Yields what --max-model-len has changed about the rotation of every token."""
    for rope in _ropes(model.hf_text_config.to_dict()):
        if "long_factor" in rope and (trained := rope.get("original_max_position_embeddings")):
            yield model.max_model_len > trained
        elif rope.get("rope_type") not in _FIXED_ROPES:
            yield model.max_model_len


def _has_own_config(model: ModelConfig) -> bool:
    """Whether the encoder is configured by the checkpoint and a dictionary of overrides alone."""
    from vllm.transformers_utils.config import get_config

    def read(name: str, format: Any) -> object:
        revision = model.revision if name == model.model else model._hf_config_revision
        options = model.trust_remote_code, revision, model.code_revision, format
        config = get_config(name, *options, token=model.hf_token)
        # The encoder's outputs come before the text's positions.
        positions = dict.fromkeys(("rope_parameters", "max_position_embeddings"))
        vars(config.get_text_config()).update(positions)
        return _plain(config.to_dict())

    if callable(model.hf_overrides):
        return False
    if not model.hf_config_path and model.config_format == "auto":
        return True
    with suppress(OSError, ValueError):  # The checkpoint has no configuration.
        used = read(model.hf_config_path or model.model, model.config_format)
        return used == read(model.model, "auto")
    return False


def _of_model(model: ModelConfig) -> Iterator[Setting]:
    is_foreign = model.is_multimodal_model and not _has_own_config(model)
    described = type(model.hf_config).__name__, model.hf_config.to_dict()
    yield "hf_config", Reach.ENCODER if is_foreign else Reach.KV, described
    # Code from another repository is imported under a name that holds its commit.
    is_borrowed = "--" in str(getattr(model.hf_config, "auto_map", ""))
    yield "code", Reach.KV, is_borrowed and type(model.hf_config).__module__
    yield "context", Reach.KV, [*_context(model)]
    yield "attention", Reach.KV, (model.architecture, model.attn_type, model.use_mla)
    yield "tuning", Reach.KV, model.override_generation_config.get("attn_temperature_tuning")
    yield "float16_weights", Reach.ENCODER, halves_weights(model)
    if model.model_impl != "auto" and model.using_transformers_backend():
        yield "model_impl", Reach.ENCODER, model.model_impl
    if model.is_multimodal_model:
        yield "video_backend", Reach.ENCODER, os.environ.get("VLLM_VIDEO_LOADER_BACKEND")


def _of_engine(config: VllmConfig) -> Iterator[Setting]:
    model, lora, more = config.model_config, config.lora_config, config.additional_config
    yield "vllm", Reach.KV, metadata.version("vllm")
    yield "eight_bits", Reach.KV, has_eight_bits(config) and TRAILER_BYTES
    yield "lora_dtype", Reach.KV, lora and lora.lora_dtype != model.dtype and lora.lora_dtype
    if isinstance(more, dict):
        more = {name: value for name, value in more.items() if not name.startswith("hw_plugin_")}
    yield "additional_config", Reach.KV, more
    if weights_identity.load_format(config.load_config) == "dummy":
        yield "random_weights", Reach.ENCODER, True
    if tower := getattr(model.hf_config, "audio_model_id", None):  # Ultravox's, kept elsewhere.
        found = weights_identity.of_repository(tower, None, config.load_config)
        yield "tower_weights", Reach.ENCODER, found or _unique()
    yield "chosen_files", Reach.ENCODER, weights_identity.choice(model, config.load_config)


def _counted(*settings: Setting) -> dict[str, tuple[Reach, object]]:
    return {name: (reach, _plain(value)) for name, reach, value in settings}


def _settings(config: VllmConfig) -> dict[str, tuple[Reach, object]]:
    resolved = (each for each in (*_of_model(config.model_config), *_of_engine(config)) if each[2])
    return _counted(*_fields(config), *resolved)


def _weights(model: ModelConfig, config: VllmConfig) -> str:
    if found := weights_identity.of_checkpoint(model, config.load_config):
        return found
    cause = weights_identity.why_unknown(model, config.load_config) or "their files were not found"
    logger.warning("Nothing cached is shared with other servers for these weights: %s.", cause)
    return _unique()


def _of_draft(config: VllmConfig) -> dict[str, tuple[Reach, object]]:
    """Returns the draft model's settings. Its KV shares the blocks, but changes no answer."""
    spec = config.speculative_config
    if not (spec and (draft := spec.draft_model_config) and draft is not config.model_config):
        return {}
    settings = _counted(*_fields(draft, "model_config."), *_of_model(draft))
    return _counted(("draft", Reach.BITS, (spec.method, _weights(draft, config), settings)))


def of(config: VllmConfig) -> Identity:
    """Returns the identity of what this process has loaded, or else of what it would load."""
    model = config.model_config
    return vars(model).get(_LOADED) or Identity(_weights(model, config), _settings(config))


def _is_needed(config: VllmConfig) -> object:
    return config.kv_transfer_config or config.ec_transfer_config


@contextmanager
def _reading(runner: Runner, source: ModelConfig, known: Identity) -> Iterator[None]:
    config = runner.vllm_config
    before = weights_identity.state(source)
    yield
    # Some models read another repository too, such as Ultravox for its language model.
    # The encoder's key leaves that out, since a scheduler must make the same key with no model.
    others = weights_identity.of_secondary(runner.model, source, config.load_config)
    settings, weights = dict(known.settings), _weights(source, config)
    if digests := [each or _unique() for each in others]:
        settings["other_weights"] = Reach.KV, digests
    if weights_identity.state(source) != before:
        logger.warning("The checkpoint changed as it loaded, so nothing cached is shared.")
        weights = _unique()
    vars(config.model_config)[_LOADED] = Identity(weights, settings)


@contextmanager
def loading(runner: Runner) -> Iterator[None]:
    """Records the identity of the model that the runner loads within."""
    if not _is_needed(config := runner.vllm_config):
        yield
        return
    # The settings come first: a model may write to its configuration, and vLLM may shorten the
    # context to fit once LongRoPE has chosen its frequencies.
    settings = _settings(config)
    with _reading(runner, config.model_config, Identity("", settings)):
        yield
        settings |= _of_draft(config)


@contextmanager
def reloading(runner: Runner, path: str | None, from_checkpoint: bool) -> Iterator[None]:
    """Records the weights that the runner reloads within. Its settings stay as they were."""
    config, source = runner.vllm_config, copy.copy(runner.model_config)
    if path:
        vars(source).update(weights_identity.moved_to(path))
    if not _is_needed(config):
        yield
    elif from_checkpoint:
        with _reading(runner, source, of(config)):
            yield
    else:
        yield
        vars(config.model_config)[_LOADED] = dataclasses.replace(of(config), weights=_unique())
