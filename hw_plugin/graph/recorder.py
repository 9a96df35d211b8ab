"""Runs a function and writes down every kernel and torch operator that it calls.

Our kernels are recorded and not run, so a trace costs only its Python, at any size, and leaves
the KV cache alone. A torch operator runs only to show the shapes of its results: it is given zeros
in place of what our kernels would have written, and it changes no memory that outlives the step.

Two hooks see the calls. `library.diverted` hands the recorder each kernel call, and as a torch
dispatch mode it sees each torch operator, which it lowers to kernels or else records as a break.
Memory that is allocated during the pass is a temporary, and any other is taken to outlive it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hw_plugin.graph import lowering
from hw_plugin.graph.eager import run_on_torch
from hw_plugin.graph.leaves import leaves, map_tensors
from hw_plugin.graph.lowering import has_storage
from hw_plugin.graph.trace import Break, Fixed, Kernel, Opaque, Trace, Uncapturable, View, rebuild
from hw_plugin.native import library
from hw_plugin.native.library import MAX_DIMS, TYPE_CODES, Input

aten = torch.ops.aten

_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
# The ways to a tensor's values that bypass the dispatcher.
_READS = {"tolist", "numpy", "data_ptr", "__array__", "__dlpack__"}


def _key(tensor: Tensor) -> StorageWeakRef:
    """Returns a key for a tensor's storage which, unlike an address, is never reused."""
    return StorageWeakRef(tensor.untyped_storage())


def _depends_on_values(operator: OpOverload, args: Sequence[Any]) -> bool:
    if operator is aten.index.Tensor:
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return any(tag in operator.tags for tag in tags)


def _written(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the arguments whose values the operator changes."""
    if not operator._schema.is_mutable or torch.Tag.inplace_view in operator.tags:
        return []
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    changed = [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
    return [leaf for leaf in leaves(changed) if has_storage(leaf)]


class _ReadGuard(TorchFunctionMode):
    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__name__", None) in _READS:
            self._refuse(f"it reads a tensor's values in Python ({func.__name__})")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[Kernel | Break] = []
        self.sizes: list[int] = []
        self.refusal: str | None = None
        self._inputs = {id(tensor): Input(index) for index, tensor in enumerate(inputs)}
        self._input_storages = set(map(_key, inputs))
        self._buffers: dict[StorageWeakRef, int | Fixed] = {}
        self._unwritten: set[StorageWeakRef] = set()
        # By the id of each argument. A model may reach one by another way, such as a hook.
        self.copies: dict[int, Tensor] = {}

    def _own(self, value: Any) -> Any:
        return self.copies.get(id(value), value)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = reason  # Kept in case the model catches the exception.
        raise Uncapturable(reason)

    def describe(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return rebuild(value, [self.describe(item) for item in value])
        if not isinstance(value, Tensor):
            return value
        if not has_storage(value):
            return Opaque(value)
        if _key(value) in self._input_storages:
            self.refuse("it computes on the attention metadata, or on a hidden view of an argument")
        storage = value.untyped_storage()
        buffer = self._buffers.setdefault(_key(value), Fixed(storage))
        if isinstance(buffer, int):
            self.sizes[buffer] = max(self.sizes[buffer], storage.nbytes())
        return View(
            buffer, value.dtype, int(value.storage_offset()), (*value.shape,), value.stride()
        )

    def kernel(self, name: str, arguments: Sequence[Any]) -> None:
        described = [self._inputs.get(id(a)) or self.describe(a) for a in map(self._own, arguments)]
        self.steps.append(Kernel(name, tuple(described)))

    def _temporary(self, tensor: Tensor) -> View:
        self._buffers[_key(tensor)] = len(self.sizes)
        self.sizes.append(0)
        return self.describe(tensor)

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, kwargs = map_tensors(self._own, (args, kwargs or {}))
        if func.overloadpacket in _ALLOCATIONS:
            result = func(*args, **kwargs)
            self._temporary(result)
            self._unwritten.add(_key(result))
            return result
        if func is aten.lift_fresh.default:  # torch.tensor(...) in the forward pass.
            self._buffers[_key(args[0])] = Fixed(args[0].untyped_storage(), literal=True)
            with self:
                return args[0].clone()
        result = lowering.lower_or_decompose(self, func, args, kwargs)
        return self._break(func, args, kwargs) if result is NotImplemented else result

    def _run_for_shapes(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        written = _written(func, args, kwargs)
        if not all(isinstance(self._buffers.get(_key(tensor)), int) for tensor in written):
            if any(returned.alias_info is None for returned in func._schema.returns):
                self.refuse(f"{func} changes lasting memory and has a result")
            return written[0] if func._schema.returns else None
        for tensor in () if func.is_view else filter(has_storage, leaves((args, kwargs))):
            if _key(tensor) in self._unwritten:
                self._unwritten.remove(_key(tensor))
                tensor.untyped_storage().fill_(0)
        with library.diverted(lambda name, arguments: None):
            return run_on_torch(func, args, kwargs)

    def _break(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _depends_on_values(func, args):
            self.refuse(f"its control flow or its shapes depend on data ({func})")
        result = self._run_for_shapes(func, args, kwargs)
        returned = leaves(result)
        if not all(leaf is None or has_storage(leaf) for leaf in returned):
            self.refuse(f"{func} returns something other than tensors")
        given = {_key(leaf) for leaf in leaves((args, kwargs)) if has_storage(leaf)}
        fresh = [leaf is not None and _key(leaf) not in given for leaf in returned]
        changes_values = bool(_written(func, args, kwargs))
        if func.namespace == "aten" and not (changes_values or any(fresh) or result is None):
            return result  # Only a new view of the same memory.
        arguments, keywords = self.describe((tuple(args), tuple(kwargs.items())))
        results = [
            self._temporary(leaf) if new else None
            for leaf, new in zip(returned, fresh, strict=True)
        ]
        # The operator may have left its results to kernels, which did not run.
        self._unwritten |= {_key(leaf) for leaf, new in zip(returned, fresh, strict=True) if new}
        self.steps.append(Break(func, arguments, keywords, tuple(results)))
        return result


def record(
    function: Callable[..., Sequence[Any]],
    arguments: Sequence[Tensor] = (),
    metadata: Sequence[Tensor] = (),
) -> Trace:
    """Traces a call of `function`. Each replay is given new `arguments`, then new `metadata`.

    The function is called with the graph's own copies of the arguments, which it is free to slice
    and change. The metadata may go to our kernels, whole, and nowhere else.
    """
    if not all(x.dtype in TYPE_CODES and 1 <= x.dim() <= MAX_DIMS for x in arguments):
        raise Uncapturable("it takes a tensor of a type or a shape that no kernel copies")
    recorder = _Recorder([*arguments, *metadata])
    with library.diverted(recorder.kernel), _ReadGuard(recorder.refuse), recorder:
        copies = [given.new_empty(given.shape) for given in arguments]
        for index, copy in enumerate(copies):
            recorder.steps.append(Kernel("copy", (recorder.describe(copy), Input(index))))
        recorder.copies = dict(zip(map(id, arguments), copies, strict=True))
        results = function(*copies)
    if recorder.refusal:
        raise Uncapturable(recorder.refusal)
    if not all(map(has_storage, results)):
        raise Uncapturable("it returns something other than tensors")
    views = recorder.describe(tuple(results))
    return Trace(tuple(recorder.steps), tuple(recorder.sizes), views)
