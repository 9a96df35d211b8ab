"""The prompt cache's part in a worker: its identity, which is all that its KV depends on.

What depends on the request is covered by vLLM's hash of a block.
"""

from __future__ import annotations

import json
import uuid
from importlib import metadata
from pathlib import Path
from typing import Any

from blake3 import blake3
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput

import hw_plugin
from hw_plugin.connectors import weights_identity
from hw_plugin.connectors.prompt_cache.feature import PROMPT_CACHE
from hw_plugin.layers.linear import PackedWeight
from hw_plugin.native import library
from hw_plugin.step.lifecycle import Runner, WorkerFeature


def _arithmetic() -> list[str]:
    """By the code itself, since a number that had to be raised by hand would be forgotten."""
    root = Path(hw_plugin.__file__).parent
    ours = weights_identity.of_files(sorted([*root.rglob("*.py"), *root.rglob("*.so")]))
    return [ours, *map(metadata.version, ("vllm", "torch", "transformers")), library.chosen_isa()]


def _chosen(config: object, names: str) -> dict[str, object]:
    return {name: getattr(config, name, None) for name in names.split()}


class PromptCacheWorker(WorkerFeature):
    @staticmethod
    def applies(runner: Runner) -> object:
        return PROMPT_CACHE.in_use(runner.vllm_config)

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        config, model = runner.vllm_config, runner.model_config
        rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
        trained = rope.get("original_max_position_embeddings")
        draft = config.speculative_config and config.speculative_config.draft_model_config
        self._factors = [
            _arithmetic(),
            _chosen(model, "dtype model_impl disable_sliding_window attention_chunk_size"),
            model.seed if config.load_config.load_format == "dummy" else None,
            # A longer context switches LongRoPE to other frequencies, from the first token on.
            "long_factor" in rope and model.max_model_len > (trained or 0),
            # A function's name does not say what it changes.
            model.hf_config.to_dict() if callable(model.hf_overrides) else None,
            model.override_generation_config.get("attn_temperature_tuning"),
            _chosen(
                model.multimodal_config,
                "mm_processor_kwargs media_io_kwargs video_pruning_rate mm_encoder_tp_mode",
            ),
            _chosen(config.cache_config, "kv_cache_dtype_skip_layers kv_sharing_fast_prefill"),
            _chosen(
                config.lora_config, "lora_dtype max_lora_rank fully_sharded_loras target_modules"
            ),
            _chosen(
                config.parallel_config,
                "rank tensor_parallel_size pipeline_parallel_size data_parallel_size "
                "enable_expert_parallel",
            ),
            # A draft model's KV shares the blocks.
            draft
            and draft is not model
            and (weights_identity.of_checkpoint(draft), draft.quantization),
        ]

    def cache_ready(self) -> None:
        self._connector: Any = get_kv_transfer_group().connector_worker  # type: ignore[attr-defined]
        self.weights_changed(from_checkpoint=True)

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Weights that came from elsewhere have no name, and share with no other server."""
        config, layout = self.runner.vllm_config, self._connector.spec.config
        weights = weights_identity.digest(config) if from_checkpoint else uuid.uuid4().hex
        packed = (x for x in self.runner.model.parameters() if isinstance(x, PackedWeight))
        formats = sorted({part.packed.format.name for weight in packed for part in weight.parts})
        factors = [*self._factors, weights, formats, layout.groups, layout.cache]
        text = json.dumps(factors, default=repr)
        self._connector.worker.identity = blake3(text.encode()).hexdigest(16)

    def before_step(self, step: SchedulerOutput) -> None:
        # An engine that polled for a load would keep Python's lock from the threads that read.
        if not step.total_num_scheduled_tokens:
            self._connector.worker.wait_for_a_load(seconds=0.02)

    def identity(self) -> str:
        return self._connector.worker.identity
