"""Chooses each token's experts: with one kernel, or by the model's own routing function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hw_plugin.config.features import refuse
from hw_plugin.config.vllm_types import FusedMoERouter, RoutedExperts
from hw_plugin.layers.feature import OTHER_MODEL
from hw_plugin.native import ops

# From the tokens and their logits to the float32 weights and the int32 ids of their experts.
Route = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# vLLM's own routers, which call CUDA kernels. Each lacks the options that it does not use.
_STANDARD = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


def _standard(router: Any) -> Route:
    bias = getattr(router, "e_score_correction_bias", None)
    options = {
        "sigmoid": router.scoring_func == "sigmoid",
        "bias": None if bias is None else bias.data.float(),
        "groups": getattr(router, "num_expert_group", 1),
        "kept_groups": getattr(router, "topk_group", 1),
        "scale": getattr(router, "routed_scaling_factor", 1),
    }
    return lambda x, logits: ops.route(logits, router.top_k, router.renormalize, **options)


def _own(router: FusedMoERouter) -> Route:
    """Wraps the model's own router, whose plain torch operators the graph lowers to kernels."""

    def route(x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = router.select_experts(x, logits, torch.int32)
        return weights.float().contiguous(), ids

    return route


def route_of(router: FusedMoERouter, layer: RoutedExperts) -> Route:
    """Returns a layer's routing function, or refuses it. Call it after the weights load."""
    kind = type(router).__name__
    scores = getattr(router, "scoring_func", "softmax")
    lacking = (
        (kind in _STANDARD and scores not in ("softmax", "sigmoid"), f"{scores} scores"),
        (layer.hash_indices_table is not None, "routing by token id"),
        (kind == "ZeroExpertRouter", "identity experts among them"),
    )
    refuse((hit, f"experts with {what}", OTHER_MODEL) for hit, what in lacking)
    return _standard(router) if kind in _STANDARD else _own(router)
