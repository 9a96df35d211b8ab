"""The worker's side: scores how each token attends to the audio, for the times of words."""

import functools

from hw_plugin.features.speech import whisper_alignment
from hw_plugin.hooks.worker import WorkerHooks


class Alignment(WorkerHooks):
    @functools.cached_property
    def _heads(self) -> list[tuple[int, int]]:
        return whisper_alignment.alignment_heads(self.runner.model_config)

    def align_speech(self, mel: bytes, tokens: list[int], frames: int) -> bytes:
        with self.runner.awake():
            return whisper_alignment.scores(self.runner.model, self._heads, mel, tokens, frames)

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since only the configuration says which heads align."""
