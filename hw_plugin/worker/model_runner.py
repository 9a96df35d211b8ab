"""vLLM's CPU model runner, with our weights and sampler, and with the features' hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin import catalog
from hw_plugin.config.subclassing import extend
from hw_plugin.connectors import identity
from hw_plugin.hooks.errors import StepErrors
from hw_plugin.hooks.worker import STAGES, Runner, StepReport, WorkerHooks
from hw_plugin.layers.feature import check_loaded
from hw_plugin.weights import loader
from hw_plugin.worker import reloading, unknown_layers
from hw_plugin.worker.prompt_logprobs import PiecewisePromptLogprobs
from hw_plugin.worker.sampler import HwSampler, HwStructuredOutputs

# Imported with this module, so that a process that preloads the worker has them too.
_PARTS = {
    path: resolve_name(path)
    for feature in catalog.FEATURES
    for path in (*feature.worker, *feature.runner_bases)
}


class _ThroughRunner(nn.Module):
    run_model: Callable[[Callable[[], Any]], Any]

    def __call__(self, *args: object, **inputs: object) -> Any:
        """Hands the runner the whole call, since `forward` would leave out the model's hooks."""
        return self.run_model(partial(super().__call__, *args, **inputs))


def _stage(method: str) -> Any:
    """Returns a method that runs vLLM's of this name, inside the features' wrappers."""
    stage = method.lstrip("_")

    def run(self: HwModelRunner, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped(stage, getattr(super(HwModelRunner, self), method))(*args, **kwargs)

    return run


class HwModelRunner(Runner):
    sampler: HwSampler | None
    hook_classes: Sequence[type[WorkerHooks]] = ()

    get_kv_cache_layer_configs = _stage("get_kv_cache_layer_configs")
    reset_encoder_cache = _stage("reset_encoder_cache")
    execute_model = _stage("execute_model")
    update_pp_decode_requests = _stage("update_pp_decode_requests")
    add_requests = _stage("add_requests")
    prepare_inputs = _stage("prepare_inputs")
    _set_active_loras = _stage("_set_active_loras")
    sample_tokens = torch.inference_mode()(_stage("sample_tokens"))
    sample = _stage("sample")
    pool = _stage("pool")

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with unknown_layers.refused(self.vllm_config), identity.loading(self):
            loader.prepare(self.model_config, self.load_config)
            super().load_model(*args, **kwargs)
            made = [kind(self) for kind in self.hook_classes if kind.applies(self)]
            for hooks in made:
                hooks.load()
        check_loaded(self.model, self.vllm_config, self.supports_mm_inputs)
        self.errors = StepErrors()
        self.wrappers = {
            stage: [*filter(None, (getattr(each, f"around_{stage}", None) for each in made[::-1]))]
            for stage in STAGES
        }
        for hooks in made:
            hooks.prepare()
        self.hooks = made  # Only now, so that a failed start closes none that is unprepared.
        if self.sampler is not None:
            self.sampler = HwSampler(self.vllm_config, self.req_states)
            self.structured_outputs_worker: Any = HwStructuredOutputs()
            self.prompt_logprobs_worker: Any = PiecewisePromptLogprobs(
                self.prompt_logprobs_worker, self.errors.attempt
            )
        extend(self.model, _ThroughRunner).run_model = self._run_model

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        reloading.check(self.vllm_config)
        with self.awake():
            given = weights_iterator, weights_path, is_checkpoint_format
            with identity.reloading(self, weights_path, from_checkpoint=weights_iterator is None):
                reloading.reload(self.model, self.vllm_config, *given)
            for hooks in self.hooks:
                hooks.weights_changed(from_checkpoint=weights_iterator is None)

    @torch.inference_mode()
    def warming_up_model(self) -> None:
        """Runs every layer once, so that one we cannot run fails now and not under a request.

        vLLM's own warm-up runs the largest batch, which takes a CPU minutes.
        """
        with unknown_layers.refused(self.vllm_config):
            for hooks in self.hooks:
                hooks.warm_up()
            hidden_states, last = self._dummy_run(1)
        if self.pooling_runner is not None:
            self._dummy_pooler_run(hidden_states)
        elif last is not None:
            self._dummy_sampler_run(last)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        for hooks in self.hooks:
            hooks.cache_ready()

    def _dummy_run(self, num_tokens: int, **options: Any) -> Any:
        # vLLM would load made-up adapters, and then unload every adapter, the user's too.
        options.setdefault("num_active_loras", 0)
        self.report = StepReport()  # Its time is no step's.
        return self.wrapped("dummy_run", super()._dummy_run)(num_tokens, **options)

    def _run_model(self, forward: Callable[[], Any]) -> Any:
        self.steps_run += 1
        result = self.wrapped("forward", forward)()
        for hooks in self.hooks:
            hooks.after_forward()
        return result

    def prepare_attn(self, input_batch: InputBatch) -> Any:
        tables, slots = super().prepare_attn(input_batch)
        for hooks in self.hooks:
            hooks.inputs_ready(input_batch, tables, slots)
        return tables, slots

    def shutdown(self) -> None:
        for hooks in reversed(self.hooks):
            hooks.close()
        self.hooks, self.wrappers = (), {}
        super().shutdown()


def runner_class(config: VllmConfig) -> type[HwModelRunner]:
    """Returns the runner's class, with the hooks and bases of the features that are in use."""
    used = catalog.in_use(config)
    bases = [_PARTS[path] for feature in used for path in feature.runner_bases]
    hooks = [_PARTS[path] for feature in used for path in feature.worker]
    return type(HwModelRunner.__name__, (HwModelRunner, *bases), {"hook_classes": hooks})
