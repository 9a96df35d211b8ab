from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from torch import nn
    from transformers import PretrainedConfig
    from vllm.config.lora import LoRAConfig
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager

hijack = Hijack(
    "expert_lora",
    summary="Applies LoRA adapters to a mixture's experts, in our kernel.",
    reason="vLLM's LoRA layer for experts works only with its own Triton kernels.",
    retire_when="vLLM lets a platform supply that layer.",
    dispensable=True,
)
hijack.relies_on("vllm.lora.layers.fused_moe:FusedMoEWithLoRA._ep_check")


@hijack.around(
    "vllm.lora.utils:from_layer",
    signature="(layer, max_loras, lora_config, packed_modules_list, model_config=...)",
)
def from_layer(
    proceed: Proceed,
    *,
    layer: nn.Module,
    max_loras: int,
    lora_config: LoRAConfig,
    packed_modules_list: list[str],
    model_config: PretrainedConfig | None,
) -> nn.Module:
    from vllm.model_executor.layers.fused_moe import MoERunner

    from hw_plugin.layers.expert_lora import ExpertsWithLoRA, FusedExpertsWithLoRA

    if not isinstance(layer, MoERunner):
        return proceed()
    kind = FusedExpertsWithLoRA if len(packed_modules_list) == 1 else ExpertsWithLoRA
    wrapped = kind(layer)
    wrapped.create_lora_weights(max_loras, lora_config, model_config)
    return wrapped


@hijack.around(
    "vllm.lora.model_manager:LoRAModelManager._create_merged_loras_inplace",
    signature="(self, lora_model)",
)
def merge(proceed: Proceed, manager: LoRAModelManager, *, lora_model: LoRAModel) -> None:
    from hw_plugin.layers.expert_lora import check_names

    check_names(lora_model.loras, manager.modules)
    proceed()
