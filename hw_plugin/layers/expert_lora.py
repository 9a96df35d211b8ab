"""LoRA on experts. vLLM's layers load and shard the adapters, and our kernel applies them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.model_executor.layers.fused_moe import MoERunner

from hw_plugin.layers.experts import HwExpertsMethod, alternates_rows
from hw_plugin.native.ops import ExpertAdapters


def check_names(adapted: Iterable[str], layers: Mapping[str, object]) -> None:
    """Raises if an adapter names the experts differently, as vLLM would silently skip them."""
    known = [name for name, layer in layers.items() if isinstance(layer, ExpertsWithLoRA)]
    # Only the end of a name counts. vLLM matches several spellings of its start.
    blocks = {name.split(".")[-2] for name in known}
    for name in adapted if known else ():
        if (found := re.search(r"(\w+)\.experts\b", name)) and found[1] not in blocks:
            raise ValueError(
                f"The adapter has weights for {name}, and vLLM calls this model's experts "
                f"{known[0]} and so on. Rename them, or merge the adapter first."
            )


class ExpertsWithLoRA(FusedMoEWithLoRA):
    """Experts whose adapters have separate pairs of matrices for the gate and up projections."""

    def __init__(self, base_layer: MoERunner) -> None:
        BaseLayerWithLoRA.__init__(self)  # vLLM's own asks for one of its Triton kernels.
        self.base_layer, self.moe_config = base_layer, base_layer.moe_config
        self._shared_experts = base_layer._shared_experts  # vLLM wraps their layers through this.
        self._ep_check()
        ranks = self.moe_config.moe_parallel_config
        self.tp_size, self.tp_rank, self.device = ranks.tp_size, ranks.tp_rank, torch.device("cpu")
        self._w13_slices = 2 if self.moe_config.is_act_and_mul else 1
        self.enable_moe_shared_loras = False

    def _first_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.w13_lora_a_stacked, self.w13_lora_b_stacked, strict=True))

    def _adapters(self, tokens: int) -> ExpertAdapters:
        def for_each_expert(stack: Tensor) -> Tensor:
            return stack.expand(-1, self.local_num_experts, -1, -1)  # Some are shared by them all.

        pairs = (self.w2_lora_a_stacked[0], self.w2_lora_b_stacked[0]), *self._first_pairs()
        stacks = [for_each_expert(stack) for pair in pairs for stack in pair]
        return ExpertAdapters(self.punica_wrapper._token_lora_indices[:tokens], *stacks)

    def set_mapping(self, punica_wrapper: Any) -> None:
        self.punica_wrapper: Any = punica_wrapper
        cast(HwExpertsMethod, self.base_layer.routed_experts.quant_method).adapters = self._adapters


class FusedExpertsWithLoRA(ExpertsWithLoRA, FusedMoE3DWithLoRA):
    """Experts whose adapters have one pair of matrices for the fused gate and up projection."""

    def __init__(self, base_layer: MoERunner) -> None:
        super().__init__(base_layer)
        self._w13_slices = 1

    def _first_pairs(self) -> list[tuple[Tensor, Tensor]]:
        ((a, b),) = super()._first_pairs()
        alternate = alternates_rows(self.base_layer.routed_experts)
        return [
            (a, half) for half in ((b[:, :, 0::2], b[:, :, 1::2]) if alternate else b.chunk(2, 2))
        ]
