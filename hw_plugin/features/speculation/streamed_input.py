"""A request whose input is streamed gets no drafts, because it goes on after it stops.

Drafts past the stop would stay in a hybrid's state, or be scheduled with the next input.
"""

from collections.abc import Iterable

from vllm.v1.core.sched.scheduler import Scheduler


def drop_drafts(scheduler: Scheduler, names: Iterable[str]) -> None:
    for name in names:
        if (request := scheduler.requests.get(name)) and request.resumable:
            request.spec_token_ids = []
