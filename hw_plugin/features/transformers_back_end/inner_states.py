"""Carries the inner layers' states that EAGLE-3 reads out of a replayed graph.

vLLM's transformers back end collects them in a list, through hooks on the layers. A replay runs no
hook, so the graph returns them among its results, and they are put in the list afterwards.
"""

from typing import Any

from torch import Tensor, nn

from hw_plugin.config.subclassing import extend
from hw_plugin.graph.compiled import compiled_modules
from hw_plugin.hooks.worker import WorkerHooks


class _Returning(nn.Module):
    collected: list[Tensor]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.collected.clear()
        return super().forward(*args, **kwargs), [*self.collected]


class _Restoring(nn.Module):
    collected: list[Tensor]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result, self.collected[:] = super().forward(*args, **kwargs)
        return result


class InnerStates(WorkerHooks):
    """Wraps each compiled module once inside its graph, and once outside."""

    def load(self) -> None:
        model, config = self.runner.model, self.runner.vllm_config
        is_read = config.speculative_config and config.speculative_config.method == "eagle3"
        self._modules = compiled_modules(model, config) if is_read else []
        for module in self._modules:
            vars(extend(module, _Returning))["collected"] = model._aux_hidden_states

    def prepare(self) -> None:
        for module in self._modules:
            extend(module, _Restoring)

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since new weights leave the model's code as it is."""
