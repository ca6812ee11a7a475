"""Records an elementwise rule as a list of ATen operations, and refuses a rule that such a list cannot stand for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..kernels.pointwise.formula import Formula, Op, Value
from ..modes import TrialMode
from .stages import LeafView
from .tree import Leaf
from .user_functions import ask

Inputs = Mapping[str, Tensor]

# The shape and value of the inputs in each trial. Whatever of them leaks into a formula makes the two differ.
_TRIALS = (((2, 3), 0.75), ((5,), 0.5))
# Elementwise in effect, though ATen does not tag them so.
_UNTAGGED = frozenset(
    {"_to_copy", "copy", "fill", "zero", "where", "masked_fill", "floor_divide", "rsub"}
    | {"bernoulli", "normal", "uniform", "softplus", "hardtanh", "hardshrink", "softshrink", "gelu", "heaviside"}
)
# Tensor methods and properties that reach Python without an ATen operation.
_READ_VALUES = frozenset(
    {"numpy", "__array__", "tolist", "__dlpack__", "data_ptr", "storage", "untyped_storage", "apply_", "map_", "map2_"}
)
_READ_SHAPE = frozenset({"shape", "size", "ndim", "dim", "numel", "__len__", "stride", "is_contiguous", "nbytes"})

_VALUE_IN_PYTHON = "reads a tensor's value in Python. Use torch.where and tensor arithmetic, not numpy or math."
_WRITES = "Return new tensors instead."


@dataclass(frozen=True)
class Trace:
    """A rule's formula, whose inputs are `update`, `param`, `count` and those that `trace` was given."""

    formula: Formula
    reads_shape: bool


def trace(
    rule: Callable[[Inputs, LeafView], Any],
    inputs: Mapping[str, bool],
    leaf: Leaf,
    matrix_shape: tuple[int, int] | None,
    where: str,
    form: str,
) -> Trace:
    """`rule` gets a tensor for each of `inputs`, 0-d unless that maps to True, and returns tensors by name."""

    def trial(size: tuple[int, ...], value: float) -> Trace:
        tensors = {  # on the CPU, since meta operations would import dynamo
            name: torch.full(size if sliced else (), value, dtype=leaf.work_dtype, device="cpu")
            for name, sliced in {"update": True, "param": True, "count": False, **inputs}.items()
        }
        view: Any = _WatchedView(LeafView(tensors["param"], tensors["count"], leaf.shape, leaf.dtype, matrix_shape))
        recorder = _Recorder(tensors, where)
        try:
            with recorder, _PythonReads(recorder, leaf.device):
                outputs = rule(tensors, view)
        except (TypeError, RuntimeError, LookupError) as error:
            raise ValueError(f"{where} failed on a trial slice: {error}. Its form is {form}.") from error
        return Trace(recorder.formula(outputs, size), reads_shape=bool(view.read & {"shape", "matrix_shape"}))

    def both_trials() -> Trace:
        first, second = (trial(*inputs) for inputs in _TRIALS)
        if repr(first) != repr(second):  # as text, because a NaN constant does not equal itself
            raise ValueError(
                f"{where} gives other operations on a second trial slice. Read leaf.shape and not the slice's, and "
                "pass what changes as a keyword."
            )
        return first

    return ask(both_trials)


class _WatchedView:
    """Notes which fields of a `LeafView` are read. A formula that needs no shape serves all leaves."""

    def __init__(self, view: LeafView) -> None:
        self.view = view
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self.view, name)


class _Recorder(TrialMode):
    """Values are told by their storage, so a write through `detach()` or `.data` reaches all aliases."""

    def __init__(self, inputs: Inputs, where: str) -> None:
        super().__init__()
        self.where, self.inputs = where, inputs
        self.values = {tensor.untyped_storage(): Value(name) for name, tensor in inputs.items()}
        self.ops: list[Op] = []

    def refuse(self, cause: str) -> NoReturn:
        raise ValueError(f"{self.where} {cause}")

    def value(self, arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        with torch._C.DisableTorchFunction():
            return self.values.get(arg.untyped_storage(), Value("captured"))

    def formula(self, outputs: Mapping[str, Any], size: tuple[int, ...]) -> Formula:
        for name, tensor in self.inputs.items():
            if self.value(tensor) != Value(name):
                self.refuse(f"changes its argument in place (by assigning to .data). {_WRITES}")
        for name, output in outputs.items():
            if not isinstance(output, Tensor) or output.shape != size:
                self.refuse(f"returns as {name} something other than a tensor of the update's shape.")
        return Formula(tuple(self.ops), {name: self.value(output) for name, output in outputs.items()})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._record(func, args, kwargs or {})

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        name = (
            func.overloadpacket.__name__.strip("_") if func.__name__.startswith("__") else func.overloadpacket.__name__
        )
        if name in ("alias", "detach"):
            return func(*args, **kwargs)  # type: ignore[no-any-return]
        self._check_writes(func, name, args, kwargs)
        name = name.removesuffix("_")
        on_slice = any(isinstance(arg, Tensor) and arg.ndim for arg in tree_leaves(args))
        if on_slice and not (torch.Tag.pointwise in func.tags or name in _UNTAGGED or name.endswith("_like")):
            self.refuse(
                f"calls {name}, a reduction or other operation that looks beyond one element, but it is "
                "given arbitrary slices of a leaf. Use fx.normwise for norms or fx.matrixwise for whole matrices."
            )
        operands, keywords = tuple(map(self.value, args)), {key: self.value(x) for key, x in kwargs.items()}
        result = super().__torch_dispatch__(func, (), args, kwargs)
        if not all(isinstance(x, Tensor) for x in tree_leaves(result)):
            self.refuse(_VALUE_IN_PYTHON)
        if name == "lift_fresh":  # torch.tensor(number)
            name, operands = "scalar_tensor", (result.tolist(),)
        for tensor in tree_leaves(result):
            self.ops.append(Op(f"t{len(self.ops)}", name, operands, keywords, tensor.dtype))
            if not func.is_view or name == "scalar_tensor":
                self.values[tensor.untyped_storage()] = Value(self.ops[-1].result)
        return result  # type: ignore[no-any-return]

    def _check_writes(self, func: Any, name: str, args: Any, kwargs: Mapping[str, Any]) -> None:
        """A rule may write only into tensors that it made."""
        for position, parameter in enumerate(func._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                for tensor in tree_leaves(args[position] if position < len(args) else kwargs.get(parameter.name, ())):
                    if (target := self.value(tensor).name) in self.inputs or target == "captured":
                        what = "its argument" if target in self.inputs else "a tensor from outside"
                        self.refuse(f"changes {what} in place ({name}). {_WRITES}")


class _PythonReads(TorchFunctionMode):
    """Covers what Python can learn of a tensor without an ATen operation, and so without the recorder."""

    def __init__(self, recorder: _Recorder, device: torch.device) -> None:
        super().__init__()
        self.recorder, self.device = recorder, device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _READ_VALUES:
            self.recorder.refuse(_VALUE_IN_PYTHON)
        if name in _READ_SHAPE and args[0].ndim and self.recorder.value(args[0]).name != "captured":
            self.recorder.refuse(
                f"reads {name} of a tensor, but it is given arbitrary slices of a leaf. Read leaf.shape, and make "
                "tensors with torch.zeros_like."
            )
        # The trial runs on the CPU, but the rule is told the leaf's device, in case it branches on that.
        if name == "device":
            return self.device
        if name in ("is_cpu", "is_cuda"):
            return name == f"is_{self.device.type}"
        return func(*map(self._on_cpu, args), **{key: self._on_cpu(x) for key, x in (kwargs or {}).items()})

    def _on_cpu(self, arg: Any) -> Any:
        return "cpu" if isinstance(arg, torch.device | str) and arg in (self.device, self.device.type) else arg
