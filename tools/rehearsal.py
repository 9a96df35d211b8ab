"""Builds a model as a worker would, and offers it the checkpoint's names and shapes.

No weight is read or written, so this takes little time and memory at any size.
"""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from hw_plugin import Refusal
from hw_plugin.config.model import dtype_of
from hw_plugin.features.sentence_transformers import pooler as saved_pooler
from hw_plugin.layers.feature import check_loaded
from hw_plugin.startup import mistakes
from hw_plugin.worker import unknown_layers
from hw_plugin.worker.worker import HwWorker

from .forecast import weights_of


class _CopyingNothing(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.copy_ and args[1].is_meta:
            return args[0]
        return func(*args, **kwargs or {})


def check(config: VllmConfig) -> None:
    """Raises the Refusal that a worker would. Several ranks and quantized files are left out."""
    model = config.model_config
    if config.parallel_config.world_size_across_dp > 1 or model.quantization:
        return
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        worker = HwWorker(config, 0, 0, f"file://{folder}/store", is_driver_worker=True)
        worker.init_device()
        with unknown_layers.refused(config), set_default_torch_dtype(dtype_of(model)):
            built: Any = initialize_model(config)
        check_loaded(built, config, worker.model_runner.supports_mm_inputs)
        saved_pooler.install(built, model)
        empty = ((each.name, torch.empty(each.shape, device="meta")) for each in weights_of(model))
        try:
            with _CopyingNothing():
                built.load_weights(empty)
        except Exception as error:
            # Any other error may only mean that the model wanted a weight's values.
            if message := mistakes.explain(error):
                raise Refusal(message) from error
