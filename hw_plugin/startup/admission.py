"""Lets `hw-plugin serve` clear memory for a model, once its size is known and before it loads."""

from collections.abc import Callable

from hw_plugin.config.vllm_types import VllmConfig

# That command sets it in each server that it starts.
wait_for_room: Callable[[VllmConfig], None] | None = None
