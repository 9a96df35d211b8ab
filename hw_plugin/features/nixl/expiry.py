"""A decoder learns that the prefiller's lease ended before the push began, and stops waiting.

The decoder asks every rank of the prefiller now and then. A rank answers only once it has released
the request's blocks, so when all have answered, nothing can still be written.
"""

import re
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import PUSH_REG_NOTIF_PREFIX
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import NixlPushConnectorWorker
from vllm.utils.cache import LRUCache

from hw_plugin.config import releases
from hw_plugin.features.nixl import withdrawal

_REMEMBERED = 1 << 16


def _client_id(request_id: str) -> str:
    """Returns the id that the client gave, without the random suffix that each engine adds."""
    return re.sub(r"-[0-9a-f]{8}$", "", request_id)


class Leases:
    """A push worker's record of leases. A decoder asks about them, and a prefiller answers."""

    def __init__(self, worker: NixlPushConnectorWorker) -> None:
        self._worker = worker
        # As a prefiller: the requests that it has released, and whether by the lease's end.
        self._released: LRUCache[str, bool] = LRUCache(_REMEMBERED)
        # As a decoder: each prefiller rank's answer, by request.
        self._answers: LRUCache[str, dict[str, bool]] = LRUCache(_REMEMBERED)

    def released(self, requests: set[str], expired: bool) -> None:
        for request in map(_client_id, requests):
            self._released[request] = expired or self._released.get(request, False)

    def ask(self, registration: dict[str, Any]) -> None:
        request = registration["request_id"]
        question = {"lease_of": request}
        if (held := self._worker._recving_metadata.get(request)) and held.remote:
            question["prefill_id"] = held.remote.request_id
        withdrawal.ask(self._worker, registration, question)

    def handle(self, notif: bytes) -> bool:
        """Handles a question or an answer about a lease, and returns whether it was one."""
        if b"lease_of" not in notif:
            return False
        message = msgspec.msgpack.decode(notif.removeprefix(PUSH_REG_NOTIF_PREFIX))
        if request := message.get("lease_of"):
            (self._take_answer if "expired" in message else self._answer)(request, message)
        return bool(request)

    def _answer(self, request: str, question: dict[str, Any]) -> None:
        worker, base = self._worker, _client_id(question.get("prefill_id", request))
        engine, *address = withdrawal.decoder_of(question)
        # A client may send the same id again.
        is_live = base in map(_client_id, tuple(worker._reqs_to_process))
        if is_live or base not in self._released or worker._ensure_handshake(engine, *address):
            return
        if expired := self._released[base]:
            worker._pending_d_registrations.pop(releases.push_key(question, request), None)
        sender = {"engine": worker.engine_id, "agent": worker.nixl_wrapper.name}
        answer = msgspec.msgpack.encode({"lease_of": request, "expired": expired} | sender)
        for agent in worker._remote_agents[engine].values():
            worker.nixl_wrapper.send_notif(agent, notif_msg=PUSH_REG_NOTIF_PREFIX + answer)

    def _take_answer(self, request: str, answer: dict[str, Any]) -> None:
        answers = self._answers.get(request, {}) | {answer["agent"]: answer["expired"]}
        self._answers[request] = answers
        asked = self._worker._remote_agents.get(answer["engine"], ())
        if len(answers) >= len(asked) and any(answers.values()):
            del self._answers[request]
            self._worker._failed_recv_reqs.put(request)
