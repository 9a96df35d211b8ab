"""transformers' dynamic rotary scaling, made to depend on a token's own position.

transformers scales by the longest position of the call, and keeps that scale for later calls. In a
batch of several requests, a long one would change the others' answers.
"""

import torch
from torch import Tensor, nn

from hw_plugin.config.subclassing import extend


class _ByOwnPosition(nn.Module):
    original_max_seq_len: int

    def forward(self, x: Tensor, position_ids: Tensor, *rest: object, **more: object) -> object:
        """Returns the tables that transformers would give if it decoded one token at a time."""
        original, limit = super().forward, self.original_max_seq_len
        original(x, torch.zeros_like(position_ids[..., :1]), *rest, **more)  # Drops the last scale.
        tables = original(x, position_ids.clamp(max=limit - 1), *rest, **more)
        positions, order = position_ids.flatten(0, -2).amax(0).sort()
        # In rising order, because the scale that transformers keeps only ever grows.
        for token in order[positions >= limit].tolist():
            scaled = original(x, position_ids[..., token : token + 1], *rest, **more)
            for table, row in zip(tables, scaled, strict=True):
                table[..., token : token + 1, :] = row
        return tables


def prepare_model(model: nn.Module) -> None:
    """Makes each dynamic RoPE module scale by a token's own position.

    vLLM has already turned the scaling off if no position can pass the trained length.
    """
    for module in model.modules():
        kind = vars(module).get("rope_type")
        kinds = kind.values() if isinstance(kind, dict) else [kind]
        if "dynamic" in kinds and hasattr(module, "original_max_seq_len"):
            extend(module, _ByOwnPosition)
