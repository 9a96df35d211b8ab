"""Carries the inner layers' states that a drafter reads out of a replayed graph.

vLLM's transformers back end collects them in a list, through hooks on the layers. A replay runs no
hook, so `Returning` adds them to the graph's results, and `Restoring` puts them back outside it.
"""

from typing import Any

from torch import Tensor, nn


class Returning(nn.Module):
    collected: list[Tensor]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.collected.clear()
        return super().forward(*args, **kwargs), [*self.collected]


class Restoring(nn.Module):
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        result, self.collected[:] = super().forward(*args, **kwargs)
        return result
