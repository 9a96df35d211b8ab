"""Finds the drafter that comes with a model: its MTP layers, or a network that lies beside it."""

import copy
import itertools
from pathlib import Path
from typing import Any

from hw_plugin.config.vllm_types import ModelConfig, VllmConfig
from hw_plugin.features import speculation
from hw_plugin.formats import GGUF
from hw_plugin.host import hub

# The arguments of vLLM's SpeculativeConfig.
Settings = dict[str, Any]
# By the text model's type, how the names of an MTP module's tensors begin. `block` counts on from
# the model's own layers.
_PREFIXES = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), "mtp.layers.{index}."),
    **dict.fromkeys(
        ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
        "model.layers.{block}.",
    ),
    "nemotron_h": "mtp.layers.{index}.enorm.",
}


def _mtp_modules(config: VllmConfig) -> int:
    """Counts those in the files. Fine-tuning often drops their weights, and keeps the config."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    model, text = config.model_config, config.model_config.hf_text_config
    if not (prefix := _PREFIXES.get(text.model_type)):
        return 0
    local = hub.folder_with_weights(model.model, model.revision, config.load_config.download_dir)
    names = get_safetensors_params_metadata(local or model.model, revision=model.revision)
    prefixes = (prefix.format(index=n, block=text.num_hidden_layers + n) for n in itertools.count())
    return next(
        n for n, own in enumerate(prefixes) if not any(name.startswith(own) for name in names)
    )


def _assistant(model: ModelConfig, cache: str | None) -> str | None:
    """Returns the folder of Gemma 4's assistant, if it is there under its publisher's name."""
    if not model.hf_text_config.model_type.startswith("gemma4"):
        return None
    name = str(Path(model.model).absolute()) if Path(model.model).is_dir() else model.model
    places = f"{name}-assistant", f"{name}/assistant"
    return next(filter(None, (hub.folder_with_weights(own, None, cache) for own in places)), None)


def find(config: VllmConfig) -> Settings | None:
    """Returns the settings of the model's own drafter, if it has one that this set-up can run."""
    model = config.model_config
    if any(hit for hit, _ in speculation.network_conflicts(config)):
        return None
    if model.quantization == GGUF:
        scheme = model.hf_config.quantization_config
        beside, modules = scheme.get("drafter"), scheme.get("mtp_modules", 0)
    else:
        folder = _assistant(model, config.load_config.download_dir)
        beside, modules = folder and {"method": "mtp", "model": folder}, _mtp_modules(config)
    if beside:
        return beside | {"num_speculative_tokens": speculation.MOST_DRAFTS}
    # vLLM builds as many modules as there are drafts. We run a single one at every depth.
    return {"method": "mtp", "num_speculative_tokens": modules} if modules else None


def describe(found: Settings) -> str:
    if "model" not in found:
        return "the model's MTP layer" + "s" * (found["num_speculative_tokens"] > 1)
    return "its assistant" if found["method"] == "mtp" else f"its {found['method']} network"


def config_for(config: VllmConfig, found: Settings) -> VllmConfig:
    """Returns a copy of the configuration that asks for the drafter, to load it with."""
    from vllm.config import SpeculativeConfig

    asking = copy.copy(config)
    asking.speculative_config = SpeculativeConfig(
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
        **found,
    )
    speculation.check(asking)
    return asking
