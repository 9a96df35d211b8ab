"""Ends the calls that wait for an engine which has died. vLLM's reader of replies just stops."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vllm.v1.engine.exceptions import EngineDeadError

from hw_plugin.config.vllm_types import AnyFuture, AsyncMPClient, SyncMPClient


def _fail(calls: dict[int, AnyFuture]) -> None:
    while calls:
        if not (future := calls.popitem()[1]).done():
            future.set_exception(EngineDeadError())


def watch(client: SyncMPClient) -> None:
    """Fails the client's utility calls and its wait for outputs once its reader has stopped."""
    # The thread must not hold the client, whose collection is what shuts the engine down.
    reader, calls = client.output_queue_thread, client.utility_results
    outputs = client.outputs_queue

    def wait() -> None:
        reader.join()
        outputs.put_nowait(EngineDeadError())
        _fail(calls)

    threading.Thread(target=wait, name="DeadEngineWatch", daemon=True).start()


@contextmanager
def watching(client: AsyncMPClient) -> Iterator[None]:
    """Fails the client's utility calls if its reader stops during this block, or already has."""

    def fail(reader: object) -> None:
        _fail(client.utility_results)

    client.ensure_alive()
    client._ensure_output_queue_task()
    reader = client.resources.output_queue_task
    assert reader
    reader.add_done_callback(fail)
    try:
        yield
    finally:
        reader.remove_done_callback(fail)
