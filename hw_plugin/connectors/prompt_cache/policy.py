"""The prompt cache's part in the engine core."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hw_plugin.connectors import adapter_identity
from hw_plugin.connectors.prompt_cache.feature import PROMPT_CACHE
from hw_plugin.step.policy import Policy, Step

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core import EngineCore

    from hw_plugin.connectors.prompt_cache.manager import Manager


def _manager(scheduler: Any) -> Manager:
    return scheduler.get_kv_connector().connector_scheduler.manager


def learn_identities(core: EngineCore) -> None:
    """Fetches the workers' identities, since only they know their weights and instruction set."""
    manager = _manager(core.scheduler)
    identities = core.model_executor.collective_rpc("prompt_cache_identity")
    manager.names = replace(manager.names, identities=identities)


def salt_with_adapter(request: EngineCoreRequest) -> None:
    """Adds the adapter's digest to `cache_salt`, since vLLM hashes only its name and path."""
    if request.lora_request:
        tag = adapter_identity.of(request.lora_request)
        request.cache_salt, request.block_hashes = f"{tag} {request.cache_salt or ''}", None


class SpoiltEntries(Policy):
    hijacks = ("prompt_cache",)

    @staticmethod
    def applies(config: VllmConfig) -> object:
        return PROMPT_CACHE.in_use(config)

    def before_update(self, step: Step) -> None:
        if failed := [name for name, error in step.errors.items() if error.spoils_kv]:
            _manager(self.scheduler).discard_unconfirmed(failed)
