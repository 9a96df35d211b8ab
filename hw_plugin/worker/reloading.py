"""Gives a running model new weights: all of them, or none."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

from hw_plugin.config.features import refuse
from hw_plugin.connectors import weights_identity
from hw_plugin.connectors.feature import NIXL_CONNECTORS, kv_connector
from hw_plugin.layers import linear
from hw_plugin.layers.linear import PackedWeight
from hw_plugin.parallel.consensus import first_of_any_rank
from hw_plugin.weights import loader


def check(config: VllmConfig) -> None:
    model, restart = config.model_config, "Restart with the new checkpoint"
    refuse(
        (hit, f"reload_weights with {what}", restart)
        for hit, what in (
            (model.is_moe or model.use_mla, "experts or latent attention"),
            (model.quantization, "quantized weights"),
            # These two name the weights once, at start-up.
            (config.ec_transfer_config, "an encoder connector, whose store has the old outputs"),
            (kv_connector(config) in NIXL_CONNECTORS, "NIXL, whose peers have the old weights"),
        )
    )


@contextmanager
def _unpacked_unless_it_fails(model: nn.Module) -> Iterator[None]:
    """Unpacks the model's weights. An error on any rank restores every rank exactly."""
    held = [
        (module, dict(module._parameters), vars(module).get("quant_method"))
        for module in model.modules()
    ]
    plain = (
        x for x in model.state_dict(keep_vars=True).values() if not isinstance(x, PackedWeight)
    )
    copies = [(x, x.data, x.data.clone()) for x in plain if not x.is_meta]
    failure = None
    try:
        linear.unpack_model(model)
        yield
    except Exception as error:
        failure = error
    if cause := first_of_any_rank(f"{type(failure).__name__}: {failure}" if failure else None):
        for module, parameters, method in held:
            module._parameters.update(parameters)
            if method:
                vars(module)["quant_method"] = method
            for weight in parameters.values():
                if isinstance(weight, PackedWeight):
                    weight.original.data = weight.original.new_empty(0)
        for tensor, memory, values in copies:
            tensor.data = memory.copy_(values)  # The graphs read it at that address.
        raise RuntimeError(f"The reload failed, and the old weights remain. {cause}") from failure


@torch.no_grad()
def reload(
    model: nn.Module,
    config: VllmConfig,
    weights: Iterable[tuple[str, Tensor]] | None,
    path: str | None,
    is_checkpoint_format: bool,
) -> None:
    """Loads some `weights`, or else a whole checkpoint, and leaves the model unpacked."""
    moved = weights_identity.moved_to(path) if path else {}
    with _unpacked_unless_it_fails(model):
        if weights is None:
            vars(source := copy.copy(config.model_config)).update(moved)
            loader.prepare(source, config.load_config)
            get_model_loader(config.load_config).load_weights(model, source)
            finalize_model_weights(model)
        elif is_checkpoint_format:
            cast(Any, model).load_weights(loader.in_known_shapes(model, weights))
            finalize_model_weights(model)
        else:
            reload_weights_from_iterator(config, model, weights, is_checkpoint_format)
    if weights is None:
        vars(config.model_config).update(moved)
