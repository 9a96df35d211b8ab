"""What vLLM asks of a platform."""

import os
from typing import Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from hw_plugin import catalog
from hw_plugin.config import releases
from hw_plugin.config.features import refuse
from hw_plugin.config.vllm_types import (
    AttentionBackendEnum,
    AttentionSelectorConfig,
    EngineInput,
    MLAPrefillBackend,
    PoolingParams,
    SamplingParams,
    VllmConfig,
)
from hw_plugin.host import Host, placement
from hw_plugin.layers.feature import check_attention, dtype_rule
from hw_plugin.native import library, runner_ops
from hw_plugin.startup import checks, command, gpu_flags, model_defaults


class HwPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"
    ray_device_key = "CPU"
    # Inductor would need a compiler at run time.
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # vLLM runs a float32 checkpoint in the first. Its activations may overflow float16, and
        # rounding GPT-2's weights to bfloat16 alone takes its log-probabilities out of parity.
        return [torch.float32, torch.float16, torch.bfloat16]

    @classmethod
    def get_compile_backend(cls) -> str:
        # Nothing is compiled. vLLM warns that the user has turned Inductor off if this is "eager".
        return "inductor"

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        runner_ops.register()

    @classmethod
    def import_ir_kernels(cls) -> None:
        import hw_plugin.layers.ir_ops  # noqa: F401

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: VllmConfig) -> Any:
        from vllm.config.kernel import IrOpPriorityConfig

        from hw_plugin.layers import ir_ops

        ours = {name: [ir_ops.PROVIDER, "native"] for name in ir_ops.IMPLEMENTED}
        return IrOpPriorityConfig.with_default(["native"], **ours)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode

        releases.keep_layerwise_reload()
        # Our results are always batch-invariant, and vLLM would answer this with CUDA kernels.
        os.environ.pop("VLLM_BATCH_INVARIANT", None)
        model_defaults.apply(vllm_config)
        for feature in catalog.FEATURES:
            feature.defaults(vllm_config)
        gpu_flags.drop(vllm_config)
        # Here, so that the user hears our cause and remedy before vLLM's own checks speak.
        checks.check_config(vllm_config)
        library.chosen_isa()  # It refuses a bad HW_PLUGIN_ISA, and runs any start-up trial.
        for feature in catalog.in_use(vllm_config):
            feature.after_checks(vllm_config)
        vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        command.imports_done()
        if (model := vllm_config.model_config) and model.original_max_model_len is None:
            model.original_max_model_len = -1  # As with `--max-model-len auto`: what fits.
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "hw_plugin.worker.worker.HwWorker"
        parallel.disable_custom_all_reduce = True
        placement.note_local_engines(vllm_config)
        alone = parallel.data_parallel_size > 1 and parallel.world_size == 1
        if alone and parallel.distributed_executor_backend == "mp":
            # vLLM's default gives each rank a second process, which spins on the worker's cores.
            parallel.distributed_executor_backend = "uni"
        # The cores that would schedule the next step are busy running this one.
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False

    @classmethod
    def validate_request(
        cls, processed_inputs: EngineInput, params: SamplingParams | PoolingParams
    ) -> None:
        from hw_plugin.api import request_limits

        request_limits.check(params)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from hw_plugin.weights import methods

        methods.register(quant)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        check_attention(attn_selector_config)
        if attn_selector_config.use_mla:
            kind = "Sparse" if attn_selector_config.use_sparse else "Latent"
            return f"hw_plugin.layers.latent_attention.Hw{kind}Backend"
        return "hw_plugin.layers.attention.HwAttentionBackend"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: object) -> type[MLAPrefillBackend]:
        from hw_plugin.layers.latent_attention import HwLatentPrefillBackend

        return HwLatentPrefillBackend

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "hw_plugin.parallel.communicator.HwCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "hw_plugin.layers.lora.HwPunicaWrapper"

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """Does nothing, since several attention layers may share a layer index here."""

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        refuse([dtype_rule(dtype)])

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        # The NIXL connector would pin the worker to one core of each node listed.
        return []

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return Host().memory().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.types.Device = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return Host().threads()

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Does nothing, since there is only one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Does nothing, since vLLM has already seeded torch's CPU generator, which is ours."""
