"""Records an elementwise rule as a list of ATen operations, and refuses rules that are not elementwise."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..kernels.pointwise.formula import Formula, Op, Value
from .stages import LeafView
from .tree import Leaf

T = TypeVar("T")
Inputs = Mapping[str, Tensor]

_SLICES = ((2, 3), (5,))
# Elementwise in effect, though ATen does not tag them so.
_UNTAGGED = frozenset(
    {"_to_copy", "alias", "detach", "copy", "fill", "zero", "where", "masked_fill", "floor_divide", "rsub"}
    | {"bernoulli", "normal", "uniform", "softplus", "hardtanh", "hardshrink", "softshrink", "gelu", "heaviside"}
)


@dataclass(frozen=True)
class Trace:
    """A rule's formula. Inputs: update, param, count, row_scale, state.<slot>, hyper.<name>.

    Outputs: update, state.<slot>.
    """

    formula: Formula
    reads_shape: bool


def in_plain_torch(fn: Callable[[], T]) -> T:
    """Call `fn` outside the caller's torch.func transforms, modes and autocast, all of which are thread-local."""
    with ThreadPoolExecutor(1) as pool, torch.random.fork_rng(devices=[]):  # a trial must not use up random numbers
        return pool.submit(fn).result()


class _WatchedView:
    def __init__(self, view: LeafView) -> None:
        self.view = view
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self.view, name)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: dict[str, Tensor], where: str) -> None:
        super().__init__()
        self.where = where
        self.inputs = inputs
        self.values = {id(tensor): Value(name) for name, tensor in inputs.items()}
        self.alive: list[Tensor] = []  # so that no id is used twice
        self.ops: list[Op] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing compiles here, and importing dynamo takes seconds

    def value(self, arg: Any) -> Any:
        return self.values.get(id(arg), Value("captured")) if isinstance(arg, Tensor) else arg

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (
            func.overloadpacket.__name__.strip("_") if func.__name__.startswith("__") else func.overloadpacket.__name__
        )
        if name == "_local_scalar_dense":
            raise ValueError(f"{self.where} reads a tensor's value in Python. Use torch.where and tensor arithmetic.")
        if name.endswith("_") and any(_same_memory(args[0], tensor) for tensor in self.inputs.values()):
            raise ValueError(f"{self.where} changes its argument in place ({name}). Return new tensors instead.")
        name = name.removesuffix("_")
        on_slice = any(isinstance(arg, Tensor) and arg.ndim for arg in torch.utils._pytree.tree_leaves(args))
        if on_slice and not (torch.Tag.pointwise in func.tags or name in _UNTAGGED or name.endswith("_like")):
            raise ValueError(
                f"{self.where} calls {name}, a reduction or other operation that looks beyond one element, but it is "
                "given arbitrary slices of a leaf. Use fx.normwise for norms or fx.matrixwise for whole matrices."
            )
        result = func(*args, **kwargs)
        if name == "lift_fresh" and result.ndim == 0:
            name, args = "scalar_tensor", (result.tolist(),)
        keywords = {key: self.value(value) for key, value in kwargs.items()}
        op = Op(f"t{len(self.ops)}", name, tuple(map(self.value, args)), keywords, result.dtype)
        self.ops.append(op)
        self.alive.append(result)
        self.values[id(result)] = Value(op.result)
        return result


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def trace(
    rule: Callable[[Inputs, LeafView], Any],
    inputs: Mapping[str, bool],
    leaf: Leaf,
    matrix_shape: tuple[int, int] | None,
    where: str,
    form: str,
) -> Trace:
    """`rule` gets a tensor for each of `inputs`, 0-d unless that maps to True, and returns tensors by name."""
    first, second = (_trace_on(size, rule, inputs, leaf, matrix_shape, where, form) for size in _SLICES)
    if repr(first) != repr(second):  # as text, because a NaN constant does not equal itself
        raise ValueError(
            f"{where} depends on the shape of its slice. Read leaf.shape, and make tensors with torch.zeros_like."
        )
    return first


def _trace_on(
    size: tuple[int, ...],
    rule: Callable[[Inputs, LeafView], Any],
    names: Mapping[str, bool],
    leaf: Leaf,
    matrix_shape: tuple[int, int] | None,
    where: str,
    form: str,
) -> Trace:
    inputs = {  # meta operations would import dynamo
        name: torch.ones(size if sliced else (), dtype=leaf.work_dtype, device="cpu")
        for name, sliced in {"update": True, "param": True, "count": False, **names}.items()
    }
    view: Any = _WatchedView(
        LeafView(inputs["param"], inputs["count"], leaf.shape, leaf.dtype, matrix_shape, inputs.get("row_scale"))
    )
    try:
        with _Recorder(inputs, where) as recorder:
            outputs = rule(inputs, view)
    except (TypeError, RuntimeError, LookupError) as error:
        raise ValueError(f"{where} failed on a trial slice: {error}. Its form is {form}.") from error
    for name, output in outputs.items():
        if not isinstance(output, Tensor) or output.shape != size:
            raise ValueError(f"{where} returns as {name} something other than a tensor of the update's shape.")
    formula = Formula(tuple(recorder.ops), {name: recorder.value(output) for name, output in outputs.items()})
    return Trace(formula, reads_shape=bool(view.read & {"shape", "matrix_shape"}))
