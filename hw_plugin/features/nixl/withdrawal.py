"""A decoder takes back blocks that it registered for a push, with the prefiller's consent.

The prefiller either has started writing, and its usual notice follows, or forgets the registration
and sends that notice with no write. So nothing is ever written into blocks that have been freed.
Asking twice is harmless, and the decoder asks until the notice comes.
"""

import threading
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import PUSH_REG_NOTIF_PREFIX
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import NixlPushConnectorWorker

from hw_plugin.config import releases

_SLEEP_SECONDS = 1.0


class LightSleep(threading.Event):
    """An event whose waits time out.

    vLLM's thread for NIXL messages sleeps on it until the engine takes a step. An idle prefiller
    takes none, and would never read a decoder's question.
    """

    def wait(self, timeout: float | None = _SLEEP_SECONDS) -> bool:
        return super().wait(timeout)


def ask(
    decoder: NixlPushConnectorWorker, registration: dict[str, Any], question: dict[str, str]
) -> None:
    """Sends the prefiller a question about a registration, in the form of that registration."""
    # With no id, a prefiller that knows nothing of this question drops it.
    message = registration | {"request_id": None} | question
    decoder._reg_send_inbox.put((registration["request_id"], message))
    decoder._push_writer_wake.set()


def decoder_of(message: dict[str, Any]) -> list[Any]:
    """Returns the engine that asked, and then the rest of what a handshake with it needs."""
    return [message[f"decode_{key}"] for key in ("engine_id", "host", "port", "tp_size")]


def _is_pushing(prefiller: NixlPushConnectorWorker, decoder_engine: str) -> bool:
    """Whether any write to that decoder has started, or is about to."""
    with prefiller._sending_transfers_lock:
        writing = decoder_engine in prefiller._inflight_pushes.values()
    return writing or not prefiller._deferred_push_inbox.empty()


def answer(prefiller: NixlPushConnectorWorker, notif: bytes) -> bool:
    """Handles a decoder's withdrawal, and returns whether the message was one."""
    if b"withdrawn" not in notif:
        return False
    message = msgspec.msgpack.decode(notif.removeprefix(PUSH_REG_NOTIF_PREFIX))
    if not (request := message.get("withdrawn")):
        return False
    engine, *address = decoder_of(message)
    key = releases.push_key(message, request)
    if (
        key in prefiller._pending_d_registrations
        and prefiller._ensure_handshake(engine, *address) is None
        # Each of a decoder's ranks registers, so a copy can be pending beside a write.
        and not _is_pushing(prefiller, engine)
    ):
        del prefiller._pending_d_registrations[key]
        notice = f"{request}:{prefiller.world_size}".encode()
        for rank in releases.push_ranks(prefiller, engine):
            agent = prefiller._remote_agents[engine][0, rank]
            prefiller.nixl_wrapper.send_notif(agent, notif_msg=notice)
    return True
