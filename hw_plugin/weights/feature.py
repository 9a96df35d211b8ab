"""Which ways of loading quantized weights are refused."""

from collections.abc import Iterator

from hw_plugin.config.features import Feature, Rule
from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.formats import AWQ, GPTQ, ONLINE
from hw_plugin.formats.checkpoints.readers import stored_scheme


def _method(config: VllmConfig) -> str | None:
    return config.model_config.quantization if config.model_config else None


def _rules(config: VllmConfig) -> Iterator[Rule]:
    method = _method(config)
    is_stored = stored_scheme(config.model_config) or method in GPTQ + AWQ
    yield (
        not is_stored and method not in ONLINE,
        f"{method} quantization of an unquantized checkpoint",
        "Set --quantization to hw_int8 or hw_int4",
    )
    # These restore a model's parameters as a GPU had them, and never call its load_weights.
    load_format = config.load_config.load_format
    yield (
        load_format in ("sharded_state", "runai_streamer_sharded", "ipc_cache", "model_share"),
        f"quantized weights with --load-format {load_format}",
        "Drop that flag",
    )


QUANTIZATION = Feature("quantized weights", _method, rules=_rules)
