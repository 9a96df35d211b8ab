"""Turns the failure of a layer that we have never heard of into a refusal that names it.

vLLM has hundreds of architectures, and many call CUDA or Triton from layers of their own. No list
of those could stay complete. So start-up builds the model and runs it once, under this guard.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from hw_plugin import Refusal
from hw_plugin.config.vllm_types import VllmConfig


def _failed_layer(error: Exception) -> str | None:
    """Returns the innermost module class that raised as it was built or run, if any did."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if frames[-1].f_code.co_name == "resolve_model_state_cls":
        return "that holds the state"
    # Any other error in loading is more likely the checkpoint's fault.
    stages = "__init__", "forward", *["load_weights"] * isinstance(error, KeyError)
    stages += ("process_weights_after_loading",) * isinstance(error, NotImplementedError)
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name in stages)
    layers = [type(owner).__name__ for owner in owners if isinstance(owner, nn.Module)]
    return layers[-1] if layers else None


@contextmanager
def refused(config: VllmConfig) -> Iterator[None]:
    try:
        yield
    except (Refusal, MemoryError, OSError):
        raise
    except Exception as error:
        layer = _failed_layer(error)
        if layer is None or "can't allocate memory" in str(error):
            raise
        remedy = "Choose a family that docs/support.md lists"
        if config.parallel_config.world_size > 1:
            remedy += ", or if this is one, a number of ranks that divides its heads"
        raise Refusal(
            f"vllm-hw-plugin cannot run the layer {layer} of {config.model_config.architecture}, "
            f"which fails on a CPU with {error!r}. {remedy}."
        ) from error
