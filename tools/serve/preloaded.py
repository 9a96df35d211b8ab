"""What the fork server imports, so that every model's server shares it and skips that time.

Nothing here may start a thread or run an operator of torch's: a fork would copy their locks.
"""

import contextlib
import gc
import importlib
from unittest import mock

import hijacks
from hw_plugin import Refusal
from hw_plugin.startup import activation

# Besides what the command itself imports, these are what a start would go on to import.
_MODULES = """
    hw_plugin.api.middleware hw_plugin.features.stored_responses.responses
    hw_plugin.features.tool_use.defaults
    hw_plugin.engine.scheduler hw_plugin.formats.gguf.model_files hw_plugin.worker.worker
    hw_plugin_tools.cli hw_plugin_tools.serve.child hw_plugin_tools.serve.sizing
    mistral_common.protocol.instruct.validator model_hosting_container_standards.sagemaker
    vllm.model_executor.layers.quantization.online.base vllm.model_executor.models.bert
    vllm.model_executor.models.llama vllm.model_executor.models.transformers.causal
    vllm.v1.engine.async_llm
"""
_ROUTES = """
    anthropic generate.structured_decisions openai.chat_completion openai.completion
    openai.responses pooling.embed pooling.scoring scale_out.render
"""


def _import() -> None:
    importlib.import_module("vllm.entrypoints.cli.serve")
    hijacks.install()
    routes = (f"vllm.entrypoints.{name}.api_router" for name in _ROUTES.split())
    for name in (*_MODULES.split(), *routes):
        with contextlib.suppress(ModuleNotFoundError):  # Another release of vLLM may have moved it.
            importlib.import_module(name)
    importlib.import_module("hw_plugin_tools.serve.flags").defaults()


gc.disable()
with (
    contextlib.suppress(Refusal),  # The first child meets it again, and reports it.
    # Once torch has looked for a GPU, vLLM would not let a forked server fork its engine.
    mock.patch("torch._C._cuda_getDeviceCount", return_value=0, create=True),
):
    if activation.decide().active:
        _import()
gc.freeze()  # A collection in a fork would copy every page.
gc.enable()
