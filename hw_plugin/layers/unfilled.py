"""Finds the parts of a model that its checkpoint did not fill.

vLLM leaves the parameters of its matrix layers uninitialised, and checks only the others after
loading. So each row is marked beforehand with a NaN that no arithmetic produces.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from hw_plugin.config.features import refuse

# By the size of a float. The short one is a NaN in bfloat16 and in float16.
_MARKS = {4: (torch.int32, 0x7FC1A5A5), 2: (torch.int16, 0x7FD5)}
_MOST_NAMED = 3


def _marked_places(name: str, values: Tensor) -> Tensor:
    """Returns an integer view of the marked places: a whole bias or vector, or each row's first."""
    bits = values.data.view(_MARKS[values.itemsize][0])
    return bits if name.endswith("bias") or bits.dim() < 2 else bits[..., 0]


def _parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    for prefix, layer in model.named_modules():
        if isinstance(layer, LinearBase | VocabParallelEmbedding | RoutedExperts):
            for name, values in layer.named_parameters(prefix, recurse=False):
                is_float = values.is_floating_point() and values.itemsize in _MARKS
                if is_float and values.is_cpu and values.numel():
                    yield name, layer, values


def mark(model: nn.Module, but: Collection[Tensor] = frozenset()) -> None:
    for name, _, values in _parameters(model):
        if values not in but:
            _marked_places(name, values).fill_(_MARKS[values.itemsize][1])


def mark_rows(matrix: Tensor, rows: Tensor) -> None:
    _marked_places("", matrix)[rows] = _MARKS[matrix.itemsize][1]


def _is_unused(model: nn.Module, config: ModelConfig, name: str, layer: Any, gap: Tensor) -> bool:
    if isinstance(layer, VocabParallelEmbedding):
        return config.runner_type == "draft"  # It may be given the target model's tables later.
    if isinstance(layer, QKVParallelLinear):
        attention = model.get_submodule(name.replace(".base_layer.", ".").rsplit(".", 2)[0])
        queries = gap[: layer.num_heads * layer.head_size]
        return getattr(attention, "is_kv_shared_layer", False) and not queries.any()
    return False


def check(
    model: nn.Module, config: ModelConfig, unwritten: Mapping[Any, Tensor] | None = None
) -> None:
    """Refuses a model with a gap, or puts zeros where they are the right value.

    A parameter in `unwritten` holds no values yet, and comes with a mask of the rows that it lacks.
    """
    unwritten = unwritten or {}
    # By a parameter's name without its numbers, so that the same part of each layer is together.
    alike: dict[str, list[tuple[str, nn.Module, Tensor, Tensor]]] = defaultdict(list)
    for name, layer, values in _parameters(model):
        if (gap := unwritten.get(values)) is None:
            gap = _marked_places(name, values) == _MARKS[values.itemsize][1]
        alike[re.sub(r"\.\d+\.", ".", name)].append((name, layer, values, gap))
    lacking = []
    for role, found in alike.items():
        # vLLM builds some biases whatever the configuration says.
        is_off = role.endswith("bias") and all(gap.any() for *_, gap in found)
        for name, layer, values, gap in (each for each in found if each[-1].any()):
            if not (is_off or _is_unused(model, config, name, layer, gap)):
                lacking.append(name)
            elif values not in unwritten:
                values.data[gap] = 0
    more = f" and {len(lacking) - _MOST_NAMED} more" * (len(lacking) > _MOST_NAMED)
    what = f"a checkpoint that lacks some of {', '.join(lacking[:_MOST_NAMED])}{more}"
    refuse([(lacking, what, "Download or convert it again")])
