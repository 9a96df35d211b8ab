"""Names the cause when a request has no token to draw, or a result that is not a number."""

from collections.abc import Sequence

import torch
from torch.utils._pytree import tree_leaves
from vllm.multimodal.inputs import MultiModalFeatureSpec

from hw_plugin.step.errors import StepError

ALL_BANNED = StepError(
    "No token is left to sample: allowed_token_ids, bad_words, logit_bias, min_tokens and the "
    "structured output together rule out every one. Loosen them.",
    bad_request=True,
    spoils_kv=False,
)
OVERFLOWED_BY_OPTIONS = StepError(
    "This request's repetition_penalty, logit_bias or temperature takes the logits past the range "
    "of float32. Use milder values.",
    bad_request=True,
    spoils_kv=False,
)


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
