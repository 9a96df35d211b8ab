"""Loads a draft model or head with vLLM's own classes."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from vllm import ModelRegistry
from vllm.config import VllmConfig, replace
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config

from hw_plugin.config.features import refuse
from hw_plugin.config.model import fill_in
from hw_plugin.features import speculation
from hw_plugin.weights import loader

_USUAL_INNER_LAYERS = 3


def _check_fit(head: Any, config: VllmConfig, layers: Sequence[int]) -> None:
    """Refuses a head that reads layers which the target lacks, or states of another width."""
    model, mixing = config.model_config, getattr(head.model, "fc", None)
    is_too_deep = max(layers, default=0) > model.get_total_num_hidden_layers()
    width = model.get_hidden_size() * (len(layers) or _USUAL_INNER_LAYERS)
    misfits = is_too_deep or (mixing and mixing.input_size != width)
    refuse([(misfits, "a drafter that was made for another model", "Use this model's own")])


def load(target: nn.Module, config: VllmConfig) -> nn.Module:
    """Returns the network that `config.speculative_config` asks for, to draft for `target`."""
    spec = config.speculative_config
    assert spec
    draft = spec.draft_model_config
    loader.prepare(draft, get_draft_load_config(config))
    if spec.method == "draft_model":
        own = replace(spec.apply_draft_overrides(config), model_config=draft, quant_config=None)
        return get_model(
            vllm_config=own, prefix="draft_model", load_config=get_draft_load_config(own)
        )
    from vllm.v1.worker.gpu.spec_decode.eagle import eagle3_utils, utils

    if spec.method == "dflash":
        from hw_plugin.models import dflash

        ModelRegistry.register_model(dflash.ARCHITECTURE, dflash.DFlash)
    if spec.method == "mtp" and not speculation.is_assistant(spec):
        # It is one more of the target's layers, and needs the settings that we gave those.
        fill_in(draft.hf_text_config, vars(config.model_config.hf_text_config))
    head = utils.load_eagle_model(target, config)
    if spec.method in speculation.READS_INNER_LAYERS:
        _check_fit(head, config, eagle3_utils.get_eagle3_aux_layers_from_config(spec) or ())
        eagle3_utils.set_eagle3_aux_hidden_state_layers(target, spec)
    # vLLM's `masked_embedding` picks the LM head's rows with torch's compiler. We do without.
    if getattr(head, "masked_embedding", None):
        head.masked_embedding = None  # type: ignore[assignment]
    return head
