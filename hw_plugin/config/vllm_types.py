"""vLLM's types for annotations, in modules that are imported before vLLM or that must start fast.

A type checker sees the real classes. At run time each is `Any`, which cannot be instantiated.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, SpeculativeConfig, VllmConfig
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import (
        NixlPullConnectorWorker,
    )
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing
    from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor
    from vllm.entrypoints.pooling.embed.serving import ServingEmbedding
    from vllm.entrypoints.pooling.types import PoolingServeContext
    from vllm.inputs import EngineInput, TokensPrompt
    from vllm.lora.request import LoRARequest
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
    from vllm.model_executor.models.registry import _LazyRegisteredModel
    from vllm.multimodal.media import MediaConnector
    from vllm.multimodal.processing.inputs import ProcessorInputs
    from vllm.outputs import PoolingRequestOutput
    from vllm.parser.engine.parser_engine_config import ParserEngineConfig
    from vllm.pooling_params import PoolingParams
    from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams
    from vllm.renderers.online_renderer import OnlineRenderer
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, EngineCoreRequestType
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.core_client import (
        AnyFuture,
        AsyncMPClient,
        DPAsyncMPClient,
        InprocClient,
        MPClient,
        SyncMPClient,
    )
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.engine.output_processor import OutputProcessor
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor
    from vllm.v1.kv_cache_interface import AttentionSpec
    from vllm.v1.kv_offload.base import ScheduleEndContext, StepEndContext, StepResult
    from vllm.v1.outputs import DraftTokenIds
    from vllm.v1.request import Request
    from vllm.v1.worker.cpu.logprob import CPUPromptLogprobsWorker
    from vllm.v1.worker.gpu_worker import Worker
else:

    def __getattr__(name: str) -> object:
        if name.startswith("__"):  # The import system asks for `__path__` and the like.
            raise AttributeError(name)
        return Any
