"""The prompt cache's part in the engine core."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hw_plugin.connectors import adapter_identity
from hw_plugin.features.prompt_cache import PROMPT_CACHE
from hw_plugin.hooks.policy import Policy, Step, tag_salt

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.executor import Executor

    from hw_plugin.features.prompt_cache.manager import Manager


class PromptCachePolicy(Policy):
    hijacks = ("prompt_cache",)

    @staticmethod
    def applies(config: VllmConfig) -> object:
        return PROMPT_CACHE.in_use(config)

    @property
    def _manager(self) -> Manager:
        connector: Any = self.scheduler.get_kv_connector()
        return connector.connector_scheduler.manager

    def started(self, executor: Executor) -> None:
        self.weights_changed(executor)

    def weights_changed(self, executor: Executor) -> None:
        """Fetches the workers' identities, since only they know their weights and processor."""
        identities: list[str] = executor.collective_rpc(
            "call_hook", args=("prompt_cache_identity",)
        )
        self._manager.names = replace(self._manager.names, identities=identities)

    def request_added(self, request: EngineCoreRequest) -> None:
        """Adds the adapter's digest to `cache_salt`, since vLLM hashes only its name and path."""
        if request.lora_request:
            tag_salt(request, adapter_identity.of(request.lora_request))

    def before_schedule(self, step: Step) -> None:
        """Has the connector finish saving any block that this step has borrowed."""
        connector: Any = self.scheduler.get_kv_connector()
        written = connector.connector_scheduler._current_batch_write_candidate_block_ids
        written.update(step.borrowed_blocks)

    def before_update(self, step: Step) -> None:
        if failed := [name for name, error in step.errors.items() if error.spoils_kv]:
            self._manager.discard_unconfirmed(failed)
