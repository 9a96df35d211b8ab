"""Makes whichever of vLLM's loaders is in use keep quantized weights quantized, and miss none."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import (
    BaseModelLoader,
    get_model_loader,
    register_model_loader,
)
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from hw_plugin.config import slow_paths
from hw_plugin.config.model import dtype_of
from hw_plugin.config.subclassing import extend
from hw_plugin.formats import GGUF, ONLINE
from hw_plugin.formats.checkpoints import readers
from hw_plugin.formats.checkpoints.published import Weights
from hw_plugin.formats.lazy import LazyWeight
from hw_plugin.formats.sources import Floats
from hw_plugin.layers import experts, unfilled
from hw_plugin.native import pages
from hw_plugin.weights import methods, online, spellings
from hw_plugin.weights.assembly import Observer, assemble
from hw_plugin.weights.copies import CopyRecorder, Target
from hw_plugin.weights.methods import QuantConfig

# `hw-plugin quantize` sets this, to save what is rounded.
observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
_PREFIX = "hw_plugin:"
# By model, the shape of each tensor of the first checkpoint that had its name.
_shapes: WeakKeyDictionary[nn.Module, dict[str, torch.Size]] = WeakKeyDictionary()


def _targets(model: nn.Module) -> list[Target]:
    """Returns the model's matrices that our kernels can multiply in any format."""
    found: dict[Tensor, Target] = {}
    for prefix, layer in model.named_modules():
        names: tuple[str, ...] = ()
        if isinstance(layer, RoutedExperts):
            names = "w13_weight", "w2_weight"
        elif isinstance(layer, VocabParallelEmbedding) or (
            isinstance(layer, LinearBase)
            and type(layer.quant_method) is UnquantizedLinearMethod
            # Replicated layers are routers and heads: small, and easily swayed. An indexer's
            # queries are the exception.
            and (not isinstance(layer, ReplicatedLinear) or prefix.endswith(".indexer.wq_b"))
            # Latent attention multiplies by this one's transpose, which cuts across its groups.
            and not prefix.endswith(".kv_b_proj")
        ):
            names = ("weight",)
        for name in names:
            weight = layer._parameters.get(name)
            if weight is not None and weight.is_cpu and weight.dim() == 1 + len(names):
                found.setdefault(weight, Target(f"{prefix}.{name}", layer, weight))
    return [target for weight, target in found.items() if weight.numel()]


def _pack(target: Target, keeps_floats_exact: bool) -> None:
    """Packs a target's recorded rows. Floats that need nothing special are left to pack_model."""
    stored = [piece.source for piece in target.pieces if piece]
    types = {source.weights.dtype for source in stored if isinstance(source, Floats)}
    would_round = keeps_floats_exact and target.parameter.dtype != torch.float32
    is_special = (
        target.bits or target.was_quantized or (would_round and types - {target.parameter.dtype})
    )
    if not (stored and is_special):
        target.make_plain()
        return
    outputs = torch.arange(len(target.piece_of_row)).view(-1, target.parameter.shape[-2])
    if target.name.endswith("w13_weight") and experts.alternates_rows(cast(Any, target.layer)):
        outputs = torch.cat([outputs[:, 0::2], outputs[:, 1::2]], 1)
    target.packed = assemble(target, outputs, observer.get())
    target.forget_pieces()


def _pack_from_parameter(target: Target) -> None:
    """Packs a weight from its parameter, when the model did more than copy rows into it."""
    if target.was_quantized:
        slow_paths.note(
            "The model rearranges some quantized weights, which are restored to 8 bits."
        )
        target.bits = 8
    values = target.parameter.data
    lazy = LazyWeight.of(Floats(values), values.shape, values.dtype)
    target.note(torch.arange(target.missing_rows), lazy)
    _pack(target, False)


def _install(model: nn.Module, targets: list[Target]) -> None:
    packed = {target.parameter: target.packed for target in targets if target.packed is not None}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            module._parameters[name] = packed.get(parameter, parameter)  # type: ignore[arg-type, assignment]
    for parameter in packed:
        parameter.data = parameter.new_empty(0)
    pages.give_back_freed()


def _lazy_floats(weights: Weights) -> Weights:
    """Wraps float matrices in LazyWeights, to track which stored tensor each row comes from."""
    for name, weight in weights:
        is_floats = weight.is_floating_point() and not isinstance(weight, LazyWeight)
        if is_floats and weight.dim() in (2, 3) and weight.numel():
            weight = LazyWeight.of(Floats(weight, name), weight.shape, weight.dtype)
        yield name, weight


def in_known_shapes(model: nn.Module, weights: Weights) -> Weights:
    """Yields the weights, raising if a reload changes a shape: vLLM would crop a larger tensor."""
    known = _shapes.setdefault(model, {})
    for name, weight in weights:
        if (shape := known.setdefault(name, weight.shape)) != weight.shape:
            raise ValueError(f"{name} is {[*weight.shape]}, and this model needs {[*shape]}")
        yield name, weight


@contextlib.contextmanager
def _reading(model: nn.Module, read: Callable[[Weights], Weights]) -> Iterator[set[str]]:
    """Passes the weights through `read` before load_weights. Yields the set of loaded names."""
    load = cast(Any, model.load_weights)
    loaded: set[str] = set()

    def load_weights(weights: Weights) -> object:
        names = load(spellings.as_vllm_expects(model, read(weights), loaded))
        loaded.update(names or ())
        return names and set(loaded)

    vars(model)["load_weights"] = load_weights
    try:
        yield loaded
    finally:
        del vars(model)["load_weights"]


@contextlib.contextmanager
def _seeming_unquantized(model: nn.Module, config: ModelConfig) -> Iterator[set[str]]:
    held = (vars(module).get("quant_config") for module in model.modules())
    own = next((each.scheme for each in held if isinstance(each, QuantConfig)), None)
    scheme = own or readers.stored_scheme(config)
    dtype = dtype_of(config)
    reader = readers.module_for(str(config.quantization)) if scheme else None

    def read(weights: Weights) -> Weights:
        weights = reader.weights(weights, scheme, dtype) if reader else weights
        return _lazy_floats(weights) if config.quantization in ONLINE else weights

    # gpt-oss looks here, and would then expect the tensors of a GPU's kernels.
    shown = getattr(config.hf_config, "quantization_config", {})
    method, shown["quant_method"] = shown.get("quant_method"), "none"
    try:
        with _reading(model, read) as loaded:
            yield loaded
    finally:
        shown["quant_method"] = method


class _Quantizing(BaseModelLoader):
    def _copy_weights(self, model: nn.Module, config: ModelConfig) -> None:
        if config.quantization == GGUF:
            from hw_plugin.formats.gguf import model_files

            scheme = readers.stored_scheme(config)
            is_head = scheme.get("drafts_by") or config.hf_config.model_type.endswith("_mtp")
            read = model_files.draft_weights if is_head else model_files.weights
            loaded = cast(Any, model).load_weights(read(scheme))
            if is_head:  # It is given the model's own tables later.
                return
        else:
            with _seeming_unquantized(model, config) as loaded:
                super().load_weights(model, config)  # type: ignore[safe-super]
        # vLLM looks for missing norms and the like only in a model that is not quantized.
        DefaultModelLoader(LoadConfig()).track_weights_loading(model, loaded or None)

    def _load_floats(self, model: nn.Module, config: ModelConfig) -> None:
        unfilled.mark(model)
        with _reading(model, functools.partial(in_known_shapes, model)):
            super().load_weights(model, config)  # type: ignore[safe-super]
        unfilled.check(model, config)

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        if not (method := model_config.quantization):
            return self._load_floats(model, model_config)
        targets = _targets(model)
        pack = functools.partial(_pack, keeps_floats_exact=method == GGUF)
        may_be_tied = getattr(model_config, "word_embeddings_untied_by_checkpoint", False)
        for target in targets if method in ONLINE else ():
            target.bits = online.bits_for(target, model, ONLINE[method], may_be_tied)
            target.is_paired = online.is_paired(target, model_config)
        if self.load_config.load_format == "dummy":
            super().load_weights(model, model_config)  # type: ignore[safe-super]
            for target in targets:
                target.is_plain = True
                target.bits = target.bits or online.bits_for(target, model, 8, may_be_tied)
        else:
            unfilled.mark(model, but={target.parameter for target in targets})
            with CopyRecorder(targets, pack):
                self._copy_weights(model, model_config)
            unwritten = (target for target in targets if not target.is_plain)
            gaps = {target.parameter: target.piece_of_row < 0 for target in unwritten}
            unfilled.check(model, model_config, gaps)
        for target in targets:
            if target.is_plain and (target.bits or target.was_quantized):
                _pack_from_parameter(target)
            elif not target.is_plain and target.packed is None:
                target.note((target.piece_of_row < 0).nonzero()[:, 0], None)  # They are not used.
                pack(target)
        _install(model, targets)


class _Selector(BaseModelLoader):
    """vLLM constructs this, and gets the loader that the user chose, with _Quantizing in front."""

    def __new__(cls, load_config: LoadConfig) -> Any:
        load_config.load_format = load_config.load_format.removeprefix(_PREFIX)
        return extend(get_model_loader(load_config), _Quantizing)  # type: ignore[type-abstract]


@functools.cache
def _register(name: str) -> None:
    register_model_loader(name)(_Selector)


def prepare(model: ModelConfig, load_config: LoadConfig) -> None:
    """Puts our loader in front of the chosen one. Call it just before vLLM loads the model."""
    if model.quantization:
        methods.register(model.quantization)
    load_config.load_format = _PREFIX + load_config.load_format.removeprefix(_PREFIX)
    _register(load_config.load_format)
