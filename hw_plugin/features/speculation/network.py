"""Runs a draft model or head on its own layers of the paged KV cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu.block_table import CPUBlockTables

from hw_plugin.config.model import dtype_of
from hw_plugin.config.subclassing import extend
from hw_plugin.features import speculation
from hw_plugin.features.speculation import loading
from hw_plugin.graph.compiled import compiled_modules
from hw_plugin.graph.eager import LoweredForward
from hw_plugin.graph.runner import GraphRunner
from hw_plugin.layers.attention import HwAttentionMetadata


def positions_of(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the ranges [first, first + count), concatenated."""
    return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


class _MtpModule(nn.Module):
    """One of a head's several MTP modules, as a network that can have a graph of its own."""

    def __init__(self, head: nn.Module, index: int) -> None:
        super().__init__()
        self.head, self.index = head, index

    def forward(self, **inputs: object) -> object:
        return self.head(**inputs, spec_step_idx=self.index)


class DraftNetwork:
    graphs: GraphRunner | None = None

    def __init__(self, target: nn.Module, config: VllmConfig) -> None:
        spec, layers = config.speculative_config, config.compilation_config.static_forward_context
        assert spec
        before = set(layers)
        try:
            self.model: Any = loading.load(target, config)
        except Exception:
            for name in set(layers) - before:
                del layers[name]
            raise
        self.layers = set(layers) - before
        for name in self.layers:
            layers[name].is_draft_layer = True
        self._config, self.spec, self.model_config = config, spec, spec.draft_model_config
        # A head reads the target's hidden states, and may share its embeddings and LM head.
        self.is_head = spec.method != "draft_model"
        self._takes_hidden = self.is_head and spec.method != "dflash"
        self.modules: list[nn.Module] = [self.model]
        if spec.use_multi_module_mtp():
            count = min(spec.num_mtp_modules(), spec.num_speculative_tokens)
            self.modules = [_MtpModule(self.model, index) for index in range(count)]
        scheduler = config.scheduler_config
        each = max(spec.num_speculative_tokens, speculation.MOST_DRAFTS) + 1
        # A request has up to `each` tokens in a draft pass, or so many more than in its step.
        self.max_tokens = scheduler.max_num_batched_tokens + each * scheduler.max_num_seqs

    def prepare_graphs(self) -> None:
        """Sets up graph replay, or eager execution. Call it after the weights are packed."""
        config = self._config
        compiled = [] if self.modules[1:] else compiled_modules(self.model, config)
        # A head is a plain stack of layers, even where vLLM would not compile it.
        compiled = compiled or self.modules * self.is_head
        if config.model_config.enforce_eager or self.spec.enforce_eager:
            for module in compiled or [self.model]:
                extend(module, LoweredForward)
        else:
            requests = config.scheduler_config.max_num_seqs
            self.graphs = GraphRunner(self.model, compiled, requests, self.max_tokens)

    def use_cache(self, cache: KVCacheConfig, tables: CPUBlockTables) -> None:
        groups = zip(cache.kv_cache_groups, tables.block_tables, tables.block_sizes, strict=True)
        self._groups = [
            (sorted(names), table.numpy(), block_size)
            for group, table, block_size in groups
            if (names := self.layers.intersection(group.layer_names))
        ]

    def metadata(
        self, slots: np.ndarray | None, firsts: np.ndarray, counts: np.ndarray
    ) -> dict[str, HwAttentionMetadata]:
        """Returns each layer's attention inputs. With no slots, they store nothing."""
        by_layer: dict[str, HwAttentionMetadata] = {}
        blocks: np.ndarray
        positions = positions_of(firsts, counts)
        starts, lengths = np.cumsum([0, *counts]), firsts + counts
        for names, table, size in self._groups:
            if slots is None:
                blocks, places = np.zeros((len(counts), 1), np.int32), np.full_like(positions, -1)
            else:
                blocks = table[slots, : -(-lengths.max() // size)]
                own_blocks = table[slots.repeat(counts), positions // size]
                # Block 0 stands in for those that a sliding window has left behind.
                places = np.where(own_blocks, own_blocks * np.int64(size) + positions % size, -1)
            arrays = starts, lengths, blocks, places
            by_layer |= dict.fromkeys(names, HwAttentionMetadata(*map(torch.from_numpy, arrays)))
        return by_layer

    def run(
        self,
        slots: np.ndarray | None,
        firsts: np.ndarray,
        counts: np.ndarray,
        tokens: np.ndarray,
        hidden: Tensor | None = None,
        *,
        module: int = 0,
        ahead: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """Feeds each request `counts` tokens from position `firsts`.

        Returns the hidden states for the LM head, and those that a head takes for its next token.
        `ahead` is added to the positions that RoPE sees.
        """
        # An image's placeholder may lie outside the vocabulary.
        known = tokens.clip(0, self.model_config.get_vocab_size() - 1)
        inputs = {
            "input_ids": torch.from_numpy(known.astype(np.int32)),
            "positions": torch.from_numpy(positions_of(firsts + ahead, counts)),
            "inputs_embeds": None,
        }
        if self._takes_hidden:
            inputs["hidden_states"] = hidden
        # set_forward_context would wait for the other data-parallel ranks.
        context = create_forward_context(self.metadata(slots, firsts, counts), self._config)
        with override_forward_context(context):
            result = self.modules[module](**inputs)
        return result if isinstance(result, tuple) else (result, result)

    def want_only(self, rows: np.ndarray) -> None:
        """Says that the next run's other rows are needed only for their KV."""
        if self.graphs:
            self.graphs.wanted_rows = torch.from_numpy(rows)

    @torch.inference_mode()
    def dummy_run(self, tokens: int) -> None:
        zeros, model = np.zeros(tokens, np.int64), self.model_config
        width = getattr(model.hf_config, "backbone_hidden_size", model.get_hidden_size())
        hidden = torch.zeros(tokens, width, dtype=dtype_of(model))
        for module in range(len(self.modules)):
            self.run(None, zeros, zeros + 1, zeros, hidden, module=module)
