"""Carries a worker's failed requests to the scheduler, which ends them with an error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorWorkerMetadata

if TYPE_CHECKING:
    from vllm.v1.outputs import ModelRunnerOutput


@dataclass
class Failures(ECConnectorWorkerMetadata):
    """Travels in place of the connector's own worker metadata, which it holds."""

    messages: dict[str, str]
    inner: Any

    def aggregate(self, other: ECConnectorWorkerMetadata) -> Failures:
        other = other if isinstance(other, Failures) else Failures({}, other)
        both = self.inner is not None and other.inner is not None
        inner = self.inner.aggregate(other.inner) if both else self.inner or other.inner
        return Failures(other.messages | self.messages, inner)


def take(output: ModelRunnerOutput) -> dict[str, str]:
    """Each failed request's message. The connector's own metadata is put back in their place."""
    report = output.ec_connector_output
    if not report or not isinstance(failures := report.ec_connector_worker_meta, Failures):
        return {}
    report.ec_connector_worker_meta = failures.inner
    return failures.messages
