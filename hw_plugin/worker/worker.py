"""The process that holds the model."""

import copy
import hashlib
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (vLLM's stand-ins for streams and events)
from vllm.distributed import get_world_group
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from hw_plugin import catalog, logger
from hw_plugin.config import slow_paths
from hw_plugin.config.features import refuse
from hw_plugin.config.model import is_recurrent
from hw_plugin.connectors.feature import has_peers
from hw_plugin.host import Host, Memory, claims, layout, placement
from hw_plugin.layers import activation, embedding, experts, rotary
from hw_plugin.native import isas, library, machine, pages, threads
from hw_plugin.parallel.watchdog import Watchdog
from hw_plugin.worker import kv_cache, summary
from hw_plugin.worker.model_runner import HwModelRunner, runner_class


class HwWorker(Worker):
    model_runner: HwModelRunner  # type: ignore[assignment]
    _watchdog: Watchdog | None = None
    _cache_pages: kv_cache.HugePages | None = None
    _claim: socket.socket | None = None

    def init_device(self) -> None:
        refuse(catalog.PLATFORM.drift_rules())
        self.device = torch.device("cpu")
        # The kernels have the only thread pool. torch's would spin on the same cores, and it
        # hangs in a forked process whose parent has used it.
        torch.set_num_threads(1)
        # vLLM compiles a few helpers on first use, which would stall a request for seconds.
        torch.compiler.set_stance("force_eager")
        index, self._local_ranks = placement.local_place(self.vllm_config, self.local_rank)
        self.layout, isa = layout.plan(Host(), index, self._local_ranks), library.chosen_isa()
        threads.start(self.layout)
        for message in machine.slow_paths():
            slow_paths.note(message)
        operands = machine.operand_type(self.model_config)
        if isa in isas.FAST_BFLOAT16 and operands in (torch.float16, torch.float32):
            slow_paths.note(
                f"This processor multiplies {operands} at half the rate of bfloat16, or less. "
                "Pass --dtype bfloat16 if the model can bear the rounding."
            )
        activation.register()
        embedding.register()
        experts.register()
        rotary.register()
        if is_recurrent(self.model_config):
            import hw_plugin.layers.mixers  # noqa: F401
        if self.parallel_config.nnodes > 1:
            # vLLM counts a host's devices to tell which ranks can reply through shared memory.
            set_assigned_physical_gpu_ids(list(range(self.parallel_config.local_world_size)))
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        if self.parallel_config.world_size_across_dp > 1:
            self._watchdog = Watchdog()
        if self.parallel_config.nnodes > 1:  # Each host's command has drawn a seed of its own.
            self.model_config.seed = get_world_group().broadcast_object(self.model_config.seed)
        set_random_seed(self.model_config.seed)
        self.model_runner = runner_class(self.vllm_config)(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[object]:
        if tag != "kv_cache":
            return nullcontext()
        layers = self.model_runner.get_kv_cache_layer_configs().values()
        block_bytes = max((layer.spec.page_size_bytes for layer in layers), default=0)
        self._cache_pages = kv_cache.HugePages(block_bytes)
        return self._cache_pages

    def determine_available_memory(self) -> int:
        layers = self.model_runner.get_kv_cache_layer_configs().values()
        config = copy.copy(self.vllm_config)
        config.model_config = copy.copy(self.model_config)

        def per_request(length: int) -> int:
            config.model_config.max_model_len = length
            return sum(layer.max_memory_usage_bytes(config) for layer in layers)

        per_block = sum(layer.spec.page_size_bytes for layer in layers)
        with claims.alone():
            # The server's own ranks divide what the others have left.
            host = Host().memory(claims.unused(self._server()))
            share = Memory(host.total // self._local_ranks, host.free // self._local_ranks)
            size = kv_cache.size(self.vllm_config, per_request, per_block, share)
            self._hold(size)
        return size

    def _server(self) -> str:
        return hashlib.sha256(self.vllm_config.instance_id.encode()).hexdigest()[:12]

    def _hold(self, size: int) -> None:
        """Tells other servers how much more memory this worker will take."""
        if self._claim:
            self._claim.close()
        self._claim = claims.claim(self._server(), size) if size else None

    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.model_runner.warming_up_model()
        self.model_runner.capture_model()
        for hooks in self.model_runner.hooks:
            hooks.ready()
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        logger.info("%s", summary.of(self, self.model_runner, self.layout))
        return CompilationTimes(language_model=0.0, encoder=0.0)

    @contextmanager
    def _telling_the_others(self) -> Iterator[None]:
        """Reports an error to the other ranks, which would otherwise hang in a collective.

        vLLM itself reports only one rank's errors.
        """
        try:
            yield
        except Exception as error:
            if self._watchdog:
                self._watchdog.report(f"failed in a step: {error!r}")
            raise

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        with self._telling_the_others():
            self.model_runner.begin_step(scheduler_output)
            return self._answer(super().execute_model(scheduler_output))

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        with self._telling_the_others():
            return self._answer(super().sample_tokens(grammar_output))

    def call_hook(self, name: str, *args: object) -> Any:
        """Lets a feature's other parts call a method of its hooks. With no such hooks, None."""
        with self._telling_the_others():
            found = (getattr(each, name) for each in self.model_runner.hooks if hasattr(each, name))
            return next(found, lambda *_: None)(*args)

    def _answer(self, output: Any) -> Any:
        """Ends the step and returns its output, or returns None if sampling is still to come."""
        if not output:
            return output
        self.model_runner.end_step()
        return self.model_runner.errors.attach(output)

    def shutdown(self) -> None:
        if self._watchdog:
            self._watchdog.stop()
        self._hold(0)
        self._cache_pages = None
        super().shutdown()

    def _discardable_cache(self) -> list[torch.Tensor]:
        """Returns the KV cache's memory, or none if NIXL or LMCache may write to it at will."""
        is_shared = has_peers(self.vllm_config)
        return self._cache_pages.allocated if self._cache_pages and not is_shared else []

    def discard(self, tags: tuple[str, ...]) -> None:
        if "weights" in tags:
            self.model_runner.sleep()
        if "kv_cache" in tags and (caches := self._discardable_cache()):
            for cache in caches:
                pages.discard(cache)
            self._hold(0)
        pages.give_back_freed()

    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache, and moves the weights to disk.

        Level 2 keeps the weights too, since not every model can reload them.
        """
        self.discard(("weights", "kv_cache"))

    def wake_up(self, tags: list[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            self.model_runner.wake()
        if (tags is None or "kv_cache" in tags) and (caches := self._discardable_cache()):
            self._hold(sum(map(len, caches)))
            for cache in caches:
                pages.spread_again(cache)
