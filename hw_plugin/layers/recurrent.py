"""What the recurrent layers of hybrid models share: their backend, and their convolution.

vLLM gives each request one block of each such layer's cache, which holds the layer's whole state.
With prefix caching, it copies the state on to a new block whenever the request crosses a block
boundary, and keeps the old one for later requests. So a step only ever needs its last block,
and the spare ones that speculation/rollback.py describes.
"""

import copy
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import CommonAttentionMetadata

from hw_plugin.layers.attention import (
    HwAttentionBackend,
    HwAttentionMetadata,
    HwAttentionMetadataBuilder,
)
from hw_plugin.native import recurrent
from hw_plugin.native.recurrent import Sequences


class HwStateMetadataBuilder(HwAttentionMetadataBuilder):
    # For the next pass alone: by request, where to keep the state after each token but the last.
    spare_blocks: Sequence[Sequence[int]] = ()

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> HwAttentionMetadata:
        batch = common_attn_metadata
        last = (batch.seq_lens.numpy()[:, None].astype("int64") - 1).clip(0)
        columns = torch.from_numpy(last // self.kv_cache_spec.block_size)
        blocks = batch.block_table_tensor.gather(1, columns)
        spares, self.spare_blocks = self.spare_blocks, ()
        if spares:  # A request with none keeps those states in its own block, which does no harm.
            blocks = blocks.repeat(1, 1 + max(map(len, spares)))
            for row, own in zip(blocks.numpy(), spares, strict=True):
                row[1 : 1 + len(own)] = own
        starts, lengths = batch.query_start_loc.detach(), batch.seq_lens.detach()
        return HwAttentionMetadata(starts, lengths, blocks, batch.slot_mapping.detach())


class HwStateBackend(HwAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[HwAttentionMetadataBuilder]:
        return HwStateMetadataBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class RecurrentLayer(MambaBase):
    """A mixin for a layer whose cache is a convolution's latest inputs, then perhaps a matrix."""

    prefix: str
    conv1d: Any  # vLLM loads the convolution into a linear layer, as [channels, 1, taps].

    def get_attn_backend(self) -> type[HwStateBackend]:
        return HwStateBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """Returns None: we save no state mid-step, so vLLM ends a step where it wants one."""

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> Any:
        """Returns vLLM's, less the spare blocks that it would hold for every request's drafts."""
        plain = copy.copy(vllm_config)
        plain.speculative_config = None
        return super().get_kv_cache_config(plain)

    def prepare_weights(self) -> None:
        """Derives what the kernels read from the weights, each time that those are loaded."""
        self._taps = self.conv1d.weight.data.squeeze(1).T.float().contiguous()

    def flops_per_token(self) -> int:
        """Returns FLOPs without the projections. A state element is decayed, added to and read."""
        return 2 * self._taps.numel() + sum(5 * state[0].numel() for state in self.kv_cache[1:])

    def sequences(self) -> Sequences:
        by_layer = cast(dict[str, HwAttentionMetadata], get_forward_context().attn_metadata)
        return Sequences(*by_layer[self.prefix].tensors()[:3])

    def convolve(self, x: Tensor, silu: bool = True) -> Tensor:
        state = self.kv_cache[0].mT if is_conv_state_dim_first() else self.kv_cache[0]
        state = state[:, : len(self._taps) - 1]  # For a GPU's rollback, vLLM adds a row a draft.
        return recurrent.convolve(x, self._taps, self.conv1d.bias, state, self.sequences(), silu)


def prepare_model(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, RecurrentLayer):
            module.prepare_weights()
