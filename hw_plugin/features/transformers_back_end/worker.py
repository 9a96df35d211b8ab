"""Prepares and checks a model on the transformers back end, before it takes any request."""

from hw_plugin.config.subclassing import extend
from hw_plugin.features.transformers_back_end import dropped_layers, inner_states, token_mixing
from hw_plugin.graph.compiled import compiled_modules
from hw_plugin.hooks.worker import WorkerHooks


class BackEnd(WorkerHooks):
    def load(self) -> None:
        model, config = self.runner.model, self.runner.vllm_config
        is_read = getattr(model, "aux_hidden_state_layers", None)
        self._modules = compiled_modules(model, config) if is_read else []
        for module in self._modules:
            vars(extend(module, inner_states.Returning))["collected"] = model._aux_hidden_states

    def prepare(self) -> None:
        for module in self._modules:
            extend(module, inner_states.Restoring)

    def warm_up(self) -> None:
        dropped_layers.check(self.runner.model, self.runner.model_config)
        token_mixing.check(self.runner)

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since new weights leave the model's code as it is."""
