"""Carries a worker's failed requests to the scheduler, which ends them with an error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorWorkerMetadata

from hw_plugin.hooks.errors import StepError
from hw_plugin.hooks.policy import Policy, Step


@dataclass
class Failures(ECConnectorWorkerMetadata):
    """Failed requests' messages, sent as worker metadata. `inner` is the connector's own."""

    messages: dict[str, str]
    inner: Any

    def aggregate(self, other: ECConnectorWorkerMetadata) -> Failures:
        other = other if isinstance(other, Failures) else Failures({}, other)
        both = self.inner is not None and other.inner is not None
        inner = self.inner.aggregate(other.inner) if both else self.inner or other.inner
        return Failures(other.messages | self.messages, inner)


class EncoderFailures(Policy):
    hijacks = ("ec_connector",)

    @staticmethod
    def applies(config: VllmConfig) -> object:
        return config.ec_transfer_config

    def before_update(self, step: Step) -> None:
        report = step.result.ec_connector_output
        if report and isinstance(failures := report.ec_connector_worker_meta, Failures):
            report.ec_connector_worker_meta = failures.inner
            step.errors |= {name: StepError(text) for name, text in failures.messages.items()}
