"""The multimodal encoder on instances of its own, and the hand-over of its outputs."""

from collections.abc import Iterator
from types import ModuleType

from hw_plugin.config.features import Feature, Rule, uses_hijack
from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.connectors.feature import IDENTITY_RELIES_ON
from hw_plugin.features.encoder import options


def _connector_rules(config: VllmConfig) -> Iterator[Rule]:
    transfer = config.ec_transfer_config
    if transfer and transfer.ec_connector == options.CONNECTOR:
        options.parse(transfer.ec_connector_extra_config)  # It raises for a bad option.
    yield uses_hijack("an EC connector", "ec_connector")


def _only_encodes(config: VllmConfig) -> object:
    produces = config.ec_transfer_config and config.ec_transfer_config.is_encode_only
    return config.model_config and (produces or config.is_mm_encoder_only)


def _encoder_only_rules(config: VllmConfig) -> Iterator[Rule]:
    for hit, flag in (
        (config.parallel_config.pipeline_parallel_size > 1, "--pipeline-parallel-size"),
        (config.kv_transfer_config, "--kv-transfer-config"),
    ):
        yield hit, f"an encoder-only instance with {flag}", "Drop that flag"


def _add_store(module: ModuleType) -> None:
    module.ECConnectorFactory.register_connector(
        options.CONNECTOR, "hw_plugin.features.encoder.store_connector", options.CONNECTOR
    )


_BASE = "vllm.distributed.ec_transfer.ec_connector"
EC_CONNECTORS = Feature(
    "encoder-cache connectors",
    lambda config: config.ec_transfer_config,
    relies_on=[
        "hw_plugin.features.encoder.store_connector",
        f"{_BASE}.base:ECConnectorBase._get_connector_metadata",
        f"{_BASE}.metrics:ECConnectorPromMetrics._counter_cls",
        f"{_BASE}.metrics:ECConnectorPromMetrics._labelnames",
        *IDENTITY_RELIES_ON,
    ],
    rules=_connector_rules,
    on_import={f"{_BASE}.factory": _add_store},
    policies=[f"{__name__}.failures:EncoderFailures"],
    worker=[f"{__name__}.ec_connector_mixin:ECConnectorHooks"],
)
ENCODER_ONLY = Feature(
    "an encoder-only instance",
    _only_encodes,
    relies_on=["vllm.v1.outputs:make_empty_encoder_model_runner_output"],
    rules=_encoder_only_rules,
    needs="encoder_only",
    lets_through="multimodal encoder-only instances",
    runner_bases=[f"{__name__}.encoder_only_runner:EncoderOnlyRunner"],
)
