"""Flags from guides for GPUs that change no answer, and have nothing to act on here."""

from collections.abc import Iterator

from hw_plugin import logger
from hw_plugin.config.vllm_types import VllmConfig

_OWN_KERNELS = "the plugin has its own kernels"
_IN_MEMORY = "the weights are in the host's memory already"


def _flags(config: VllmConfig) -> Iterator[tuple[str, str, object, str, object]]:
    """Yields each flag, why it is ignored, and the object, attribute and default behind it."""
    offload, kernels = config.offload_config, config.kernel_config
    yield "--attention-backend", _OWN_KERNELS, config.attention_config, "backend", None
    yield "--moe-backend", _OWN_KERNELS, kernels, "moe_backend", "auto"
    yield "--linear-backend", _OWN_KERNELS, kernels, "linear_backend", "auto"
    yield "--cpu-offload-gb", _IN_MEMORY, offload.uva, "cpu_offload_gb", 0
    yield "--offload-group-size", _IN_MEMORY, offload.prefetch, "offload_group_size", 0


def _ignore(flag: str, reason: str) -> None:
    logger.warning("%s is ignored on a CPU: %s.", flag, reason)


def drop(config: VllmConfig) -> None:
    """Warns of each GPU flag and resets it, so that child processes do not warn again."""
    for flag, reason, owner, name, default in _flags(config):
        if getattr(owner, name) != default:
            _ignore(flag, reason)
            setattr(owner, name, default)
    compilation = config.compilation_config
    if isinstance(compilation.mode, int) and compilation.mode:
        _ignore("torch.compile", "the plugin replays graphs of its own")
    if (
        isinstance(compilation.cudagraph_capture_sizes, list)
        and compilation.cudagraph_capture_sizes
    ):
        _ignore("--cudagraph-capture-sizes", "one graph serves every size")
        compilation.cudagraph_capture_sizes = []
    if isinstance(most := compilation.max_cudagraph_capture_size, int) and most:
        _ignore("--max-cudagraph-capture-size", "one graph serves every size")
        compilation.max_cudagraph_capture_size = 0
