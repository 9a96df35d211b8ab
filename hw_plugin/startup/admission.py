"""Lets `hw-plugin serve` clear memory for a model, once its size is known and before it loads."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# That command sets it in each server that it starts.
wait_for_room: Callable[[VllmConfig], None] | None = None
