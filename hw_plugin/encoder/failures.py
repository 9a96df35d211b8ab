"""Carries a worker's failed requests to the scheduler, which ends them with an error."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorWorkerMetadata

from hw_plugin import failed_requests
from hw_plugin.step_errors import StepError


@dataclass
class Failures(ECConnectorWorkerMetadata):
    """Travels in place of the connector's own worker metadata, which it holds."""

    messages: dict[str, str]
    inner: Any

    def aggregate(self, other: Any) -> "Failures":
        other = other if isinstance(other, Failures) else Failures({}, other)
        both = self.inner is not None and other.inner is not None
        inner = self.inner.aggregate(other.inner) if both else self.inner or other.inner
        return Failures(other.messages | self.messages, inner)


def update(scheduler: Any, output: Any, original: Callable[[], Any]) -> Any:
    """Around update_from_output."""
    report = output.ec_connector_output
    failures = report and report.ec_connector_worker_meta
    if not isinstance(failures, Failures):
        return original()
    report.ec_connector_worker_meta = failures.inner
    errors = {request: StepError(message) for request, message in failures.messages.items()}
    return failed_requests.end(scheduler, errors, original)
