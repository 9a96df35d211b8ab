"""Lets the texts of several API requests take turns, so that a large batch holds up no other."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.hooks.policy import Policy, Step


def batch_of(request_id: str) -> str:
    """Returns the id of the API request, to which vLLM has added an index and a random suffix."""
    return request_id.rsplit("-", 2)[0].partition("-prompt-")[0]  # The latter, for a text's chunks.


def in_turns(request_ids: Iterable[str]) -> list[str]:
    """Returns each batch's first text, then each one's second, and so on."""
    batches = defaultdict(list)
    for name in request_ids:
        batches[batch_of(name)].append(name)
    return [name for turn in itertools.zip_longest(*batches.values()) for name in turn if name]


class FairBatches(Policy):
    hijacks = ("fair_batches",)

    @staticmethod
    def applies(config: VllmConfig) -> object:
        is_pooling = config.model_config.runner_type == "pooling"
        return is_pooling and config.scheduler_config.policy == "fcfs"

    def before_schedule(self, step: Step) -> None:
        queue = self.scheduler.waiting
        waiting = {request.request_id: request for request in queue}
        if (order := in_turns(waiting)) != [*waiting]:
            queue.remove_requests([*waiting.values()])
            for name in order:
                queue.add_request(waiting[name])
