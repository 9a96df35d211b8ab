"""Names the cause when the model's output for a request is not a number."""

from collections.abc import Sequence

import torch
from torch.utils._pytree import tree_leaves
from vllm.multimodal.inputs import MultiModalFeatureSpec

from hw_plugin.hooks.errors import StepError


def not_finite(media: Sequence[MultiModalFeatureSpec], dtype: torch.dtype) -> StepError:
    """Returns the error for a request on which the model itself gave NaN or infinity."""
    for index, item in enumerate(media):
        leaves = tree_leaves(item.data.get_data()) if item.data is not None else ()
        if not all(leaf.isfinite().all() for leaf in leaves if isinstance(leaf, torch.Tensor)):
            message = f"The {item.modality} at index {index} holds NaN or infinity."
            return StepError(message, bad_request=True)
    cause = "Check the checkpoint's weights, and any LoRA adapter's."
    if dtype == torch.float16:
        cause = (
            "Its activations have probably passed 65,504, the most that float16 holds. "
            "Restart with --dtype bfloat16 or --dtype float32."
        )
    return StepError(f"The model's output for this request is NaN or infinite. {cause}")
