"""Runs the checks of a model on the transformers back end, before it takes any request."""

from hw_plugin.features.transformers_back_end import dropped_layers, token_mixing
from hw_plugin.hooks.worker import WorkerHooks


class BackEndCheck(WorkerHooks):
    def warm_up(self) -> None:
        dropped_layers.check(self.runner.model, self.runner.model_config)
        token_mixing.check(self.runner)

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since new weights leave the model's code as it is."""
