"""Refuses a model on vLLM's transformers back end whose tokens meet in a way that vLLM drops.

vLLM gives such a model one step's new tokens, of all requests, as one sequence, and replaces its
attention. That is right only if tokens meet nowhere else, and if the model asks its attention for
no more than vLLM's layer does. A few dummy steps show both, for any architecture:

- With attention cut out, each token must have the same values among other tokens, in another order.
- Each mask must be one of transformers' own, and match the layer over the whole context.
- Each other argument of attention must be one that we know.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor, nn

from hw_plugin.config.features import refuse

if TYPE_CHECKING:
    from vllm.config import ModelConfig

    from hw_plugin.hooks.worker import Runner

_TOKENS = 8
_INTERFACES = "vllm", "vllm_mla"
# vLLM applies these or checks them itself, or the mask says the same, or attention ignores them.
_HARMLESS = {"scaling", "s_aux", "sliding_window", "is_causal", "position_ids", "cache_position"}


def _layer_sees(layer: Any, queries: Tensor, keys: Tensor) -> Tensor:
    """Returns whether each query attends to each key in one of vLLM's attention layers."""
    is_near = (queries - keys).abs() < (getattr(layer, "sliding_window", None) or math.inf)
    return is_near & (keys <= queries) if _is_causal(layer) else is_near


def _is_causal(layer: nn.Module) -> bool:
    return getattr(layer, "attn_type", "decoder") == "decoder"


class _Probe:
    """Stands in for attention and for the making of masks, and notes what the model does."""

    gives_masks = False

    def __init__(self, runner: Runner) -> None:
        self._runner, self.problems = runner, dict[str, None]()
        self._masks: list[tuple[Tensor, Callable[..., Tensor]]] = []
        self._values: list[tuple[str, Tensor]] = []

    def make_mask(self, *, mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
        shape = options["batch_size"], 1, options["q_length"], options["kv_length"]
        self._masks.append((torch.zeros(shape, dtype=options.get("dtype")), mask_function))
        return self._masks[-1][0]

    def _mask_fits(self, layer: nn.Module, mask: Tensor) -> bool:
        if mask.any():  # The model has written to it, or made its own.
            return False
        rule = next((rule for made, rule in self._masks if made.is_set_to(mask)), None)
        length = self._runner.model_config.max_model_len
        keys, zero = torch.arange(length)[None], torch.tensor(0)
        queries = torch.tensor([0, length // 3, length // 2, length - 1])[:, None]
        sees = _layer_sees(layer, queries, keys)
        return bool(rule and (rule(zero, zero, queries, keys) == sees).all())

    def _differences(
        self, module: Any, mask: Tensor | None, options: dict[str, Any]
    ) -> Iterator[str]:
        layer = module.attn
        if mask is not None:
            if not self._mask_fits(layer, mask):
                yield "attention mask"
        elif not self._masks and self.gives_masks:  # Then its flags are all that it has.
            asked = options.get("is_causal", getattr(module, "is_causal", True))
            window = getattr(layer, "sliding_window", None)
            if (asked, options.get("sliding_window")) != (_is_causal(layer), window):
                yield "attention mask"
        if (options.pop("softcap", None) or None) != (getattr(layer.impl, "soft_cap", 0) or None):
            yield "soft cap"
        for name, value in options.items():
            if name not in _HARMLESS and (isinstance(value, Tensor) or value):
                yield f"attention argument {name}"

    def attend(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def attention(
            module: nn.Module, *inputs: Any, attention_mask: Tensor | None = None, **options: Any
        ) -> tuple[Tensor, None]:
            query, key, value, mask, *_ = *inputs, attention_mask
            name = type(module).__name__
            for what in self._differences(module, mask, {**options}):
                self.problems[f"the {what} of {name}"] = None
            shape = original(module, query, key, value, None, **options)[0].shape
            rows = [x.movedim(-2, 0).flatten(1) for x in (query, key, value)]
            self._values.append((f"before {name}", torch.cat(rows, dim=1)))
            columns = torch.arange(shape[1:].numel()) % rows[2].shape[1]
            return rows[2][:, columns].view(shape), None

        return attention

    def run(self, order: list[int]) -> list[tuple[str, Tensor]]:
        """Runs these of the probe's tokens, and returns their values at each stage."""
        rows, vocabulary = torch.tensor(order), self._runner.model_config.get_vocab_size()

        def noise(like: Tensor) -> Tensor:
            generator = torch.Generator().manual_seed(0)
            return torch.randn(_TOKENS, like.shape[-1], generator=generator)[rows].to(like)

        def give(model: nn.Module, args: object, inputs: dict[str, Any]) -> Any:
            new: dict[str, object] = {"positions": rows.expand_as(inputs["positions"]).clone()}
            if (ids := inputs.get("input_ids")) is not None:
                new["input_ids"] = ((rows + 1) * vocabulary // (_TOKENS + 2)).to(ids)
            if (embeddings := inputs.get("inputs_embeds")) is not None:
                new["inputs_embeds"] = noise(embeddings)
            if earlier_stage := inputs.get("intermediate_tensors"):
                hidden = noise(earlier_stage["hidden_states"])
                new["intermediate_tensors"] = type(earlier_stage)({"hidden_states": hidden})
            return args, inputs | new

        def take(model: nn.Module, args: object, result: Any) -> None:
            hidden = result[0] if isinstance(result, tuple) else result
            hidden = hidden if isinstance(hidden, Tensor) else hidden["hidden_states"]
            self._values.append(("after its last attention", hidden.clone()))

        model, self._values, self._masks = self._runner.model, [], []
        with (
            model.register_forward_pre_hook(give, with_kwargs=True),
            model.register_forward_hook(take),
        ):
            self._runner._dummy_run(len(order))
        return self._values


def _replaced(table: Any, make: Callable[[str], object]) -> AbstractContextManager[object]:
    """Changes vLLM's entries in one of transformers' tables of functions."""
    return mock.patch.dict(table._global_mapping, {name: make(name) for name in _INTERFACES})


@contextmanager
def _with_whole_windows(config: ModelConfig) -> Iterator[None]:
    """Sets windows that vLLM unset to the whole context, for models that make an unused mask."""
    text = config.hf_text_config
    unset = [x for x in ("sliding_window", "attention_chunk_size") if getattr(text, x, 0) is None]
    vars(text).update(dict.fromkeys(unset, config.max_model_len))
    try:
        yield
    finally:
        vars(text).update(dict.fromkeys(unset))


def refuse_on_back_end(config: ModelConfig, parts: Iterable[str]) -> None:
    name, is_chosen = config.hf_config.model_type, config.model_impl == "transformers"
    remedy = "Drop --model-impl" if is_chosen else "Choose a family that docs/support.md lists"
    back_end = f"in {name}, which vLLM's transformers back end would get wrong"
    refuse((True, f"{what} {back_end}", remedy) for what in parts)


def check(runner: Runner) -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    probe, config = _Probe(runner), runner.model_config
    every = [*range(min(_TOKENS, runner.max_num_tokens, config.max_model_len))]
    some = every[::-2]
    with _replaced(ALL_ATTENTION_FUNCTIONS, lambda x: probe.attend(ALL_ATTENTION_FUNCTIONS[x])):
        stages = zip(probe.run(every), probe.run(some), strict=True)
        probe.gives_masks = True
        with (
            _replaced(ALL_MASK_ATTENTION_FUNCTIONS, lambda name: probe.make_mask),
            _with_whole_windows(config),
        ):
            probe.run(every)
    runner.steps_run = 0  # The probe's runs would count as steps that missed a graph.
    if runner.graphs:
        runner.graphs.steps.clear()
    for (where, together), (_, apart) in stages:
        # Our kernels give a row the same bits in any batch. The margin is for torch's own.
        margin = max(1e-4, 2 * torch.finfo(together.dtype).eps) * apart.float().norm()
        if (together[some].float() - apart.float()).norm() > margin:
            probe.problems[f"the mixing of tokens {where}"] = None
            break
    refuse_on_back_end(config, probe.problems)
