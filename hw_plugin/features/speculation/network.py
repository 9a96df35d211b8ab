"""A draft model or head: loading it, and running it on its own layers of the paged KV cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, replace
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu.block_table import CPUBlockTables

from hw_plugin.config.model import dtype_of
from hw_plugin.config.subclassing import extend
from hw_plugin.graph.compiled import compiled_modules
from hw_plugin.graph.eager import LoweredForward
from hw_plugin.graph.runner import GraphRunner
from hw_plugin.layers.attention import HwAttentionMetadata
from hw_plugin.weights import loader


def _load(target: nn.Module, config: VllmConfig) -> nn.Module:
    spec = config.speculative_config
    assert spec
    loader.prepare(spec.draft_model_config, get_draft_load_config(config))
    if spec.method == "draft_model":
        separate = replace(
            spec.apply_draft_overrides(config),
            model_config=spec.draft_model_config,
            quant_config=None,
        )
        return get_model(
            vllm_config=separate, prefix="draft_model", load_config=get_draft_load_config(separate)
        )
    from vllm.v1.worker.gpu.spec_decode.eagle import eagle3_utils, utils

    if spec.method == "mtp":  # It is one more of the target's layers, with the settings we added.
        own = spec.draft_model_config.hf_text_config
        for name, value in vars(config.model_config.hf_text_config).items():
            if not hasattr(own, name):
                setattr(own, name, value)
    if spec.method == "eagle3":
        eagle3_utils.set_eagle3_aux_hidden_state_layers(target, spec)
    return utils.load_eagle_model(target, config)


def positions_of(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the ranges [first, first + count), concatenated."""
    return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


class DraftNetwork:
    graphs: GraphRunner | None = None

    def __init__(self, target: nn.Module, config: VllmConfig) -> None:
        spec, layers = config.speculative_config, config.compilation_config.static_forward_context
        assert spec
        before = set(layers)
        try:
            self.model: Any = _load(target, config)
        except Exception:
            for name in set(layers) - before:
                del layers[name]
            raise
        self.layers = set(layers) - before
        for name in self.layers:
            layers[name].is_draft_layer = True
        self._config, self.model_config = config, spec.draft_model_config
        # A head reads the target's hidden states, and may share its embeddings and LM head.
        self.is_head = spec.method != "draft_model"
        self._eager = config.model_config.enforce_eager or spec.enforce_eager
        # Drafting takes up to two tokens of each request at once.
        scheduler = config.scheduler_config
        self.max_tokens = max(scheduler.max_num_batched_tokens, 2 * scheduler.max_num_seqs)

    def prepare_graphs(self) -> None:
        """Sets up graph replay, or eager execution. Call it after the weights are packed."""
        compiled = compiled_modules(self.model, self._config)
        if self._eager:
            for module in compiled or [self.model]:
                extend(module, LoweredForward)
        else:
            requests = self._config.scheduler_config.max_num_seqs
            self.graphs = GraphRunner(self.model, compiled, requests, self.max_tokens)

    def use_cache(self, cache: KVCacheConfig, tables: CPUBlockTables) -> None:
        groups = zip(cache.kv_cache_groups, tables.block_tables, tables.block_sizes, strict=True)
        self._groups = [
            (sorted(names), table.numpy(), block_size)
            for group, table, block_size in groups
            if (names := self.layers.intersection(group.layer_names))
        ]

    def run(
        self,
        slots: np.ndarray | None,
        firsts: np.ndarray,
        counts: np.ndarray,
        tokens: np.ndarray,
        hidden: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Feeds each request `counts` tokens from position `firsts`. With no slots, stores nothing.

        Returns the hidden states for the LM head, and those that a head takes for its next token.
        """
        positions = positions_of(firsts, counts)
        by_layer: dict[str, HwAttentionMetadata] = {}
        blocks: np.ndarray
        starts, lengths = np.cumsum([0, *counts]), firsts + counts
        for names, table, size in self._groups:
            if slots is None:
                blocks, places = np.zeros((len(counts), 1), np.int32), np.full_like(positions, -1)
            else:
                blocks = table[slots, : -(-lengths.max() // size)]
                own_blocks = table[slots.repeat(counts), positions // size]
                places = own_blocks * np.int64(size) + positions % size
            arrays = starts, lengths, blocks, places
            by_layer |= dict.fromkeys(names, HwAttentionMetadata(*map(torch.from_numpy, arrays)))
        # An image's placeholder may lie outside the vocabulary.
        known = tokens.clip(0, self.model_config.get_vocab_size() - 1)
        ids = torch.from_numpy(known.astype(np.int32))
        inputs = {"input_ids": ids, "positions": torch.from_numpy(positions), "inputs_embeds": None}
        if self.is_head:
            inputs["hidden_states"] = hidden
        # set_forward_context would wait for the other data-parallel ranks.
        with override_forward_context(create_forward_context(by_layer, self._config)):
            result = self.model(**inputs)
        return result if isinstance(result, tuple) else (result, result)

    @torch.inference_mode()
    def dummy_run(self, tokens: int) -> Tensor:
        zeros, model = np.zeros(tokens, np.int64), self.model_config
        hidden = torch.zeros(tokens, model.get_hidden_size(), dtype=dtype_of(model))
        return self.run(None, zeros, zeros + 1, zeros, hidden)[0]
