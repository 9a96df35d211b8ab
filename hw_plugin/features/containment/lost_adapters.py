"""Lets a step run without the LoRA adapters that can no longer be read."""

from collections.abc import Callable
from typing import Any

from vllm.lora.worker_manager import WorkerLoRAManager

from hw_plugin import logger
from hw_plugin.hooks.errors import StepError
from hw_plugin.hooks.worker import Runner
from hw_plugin.parallel.consensus import on_any_rank


def _unreadable(manager: WorkerLoRAManager, adapters: set[Any]) -> set[int]:
    lost = set()
    for adapter in adapters:
        try:
            manager.add_adapter(adapter)
        except Exception:
            logger.exception("The LoRA adapter %r could not be read.", adapter.lora_name)
            lost.add(adapter.lora_int_id)
    return lost


def activate(
    runner: Runner,
    original: Callable[..., None],
    logit_ids: tuple[int, ...],
    token_ids: tuple[int, ...],
    adapters: set[Any],
) -> None:
    """Activates the adapters. An unreadable one's requests run on the base model, and fail."""
    try:
        original(logit_ids, token_ids, adapters)
        unreadable = None
    except Exception:
        unreadable = _unreadable(runner.lora_manager, adapters)
    numbers = sorted(adapter.lora_int_id for adapter in adapters)
    lost = on_any_rank({number: number in (unreadable or ()) for number in numbers})
    if lost or unreadable is not None:
        kept = (tuple(0 if n in lost else n for n in ids) for ids in (logit_ids, token_ids))
        original(*kept, {adapter for adapter in adapters if adapter.lora_int_id not in lost})
    for request, adapter in runner.lora_state.lora_requests.items():
        if adapter.lora_int_id in lost:
            message = f"The files of the LoRA adapter {adapter.lora_name!r} can no longer be read."
            runner.errors.add(request, StepError(message, is_lost_adapter=True))
