"""What the model runner asks of a source of drafts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.v1.worker.cpu.input_batch import InputBatch

    from hw_plugin.features.speculation.budget import Budget, Proposal


class Drafter(ABC):
    # For each grade that it gives a draft, the likely rate of acceptance.
    priors: Sequence[float]

    def add_request(self, slot: int) -> None:  # noqa: B027
        """Called when the runner puts a new or resumed request in this row of its state."""

    @abstractmethod
    def propose(
        self,
        proposals: Sequence[Proposal],
        budget: Budget,
        batch: InputBatch,
        features: Sequence[Tensor],
    ) -> None:
        """Fills in the proposals, which are those of the batch's requests that drew a token.

        The runner's state already holds the step's tokens. `features` are the target's hidden
        states for the batch: its last layer's, or for EAGLE-3 those of several.
        """
