"""Records an elementwise rule as a list of ATen operations, and refuses rules that are not elementwise."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..kernels.formula import Formula, Op, Value
from .stages import Elementwise, LeafView
from .tree import Leaf

T = TypeVar("T")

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


def trace(stage: Elementwise, leaf: Leaf, matrix_shape: tuple[int, int] | None) -> Trace:
    where = f"elementwise stage {stage.name!r}, on leaf {leaf.path!r},"
    first, second = (_trace_on(size, stage, leaf, matrix_shape, where) for size in _SLICES)
    if repr(first) != repr(second):  # as text, because a NaN constant does not equal itself
        raise ValueError(
            f"{where} depends on the shape of its slice. Read leaf.shape, and make tensors with torch.zeros_like."
        )
    return first


def _trace_on(
    size: tuple[int, ...], stage: Elementwise, leaf: Leaf, matrix_shape: tuple[int, int] | None, where: str
) -> Trace:
    def blank(*shape: int) -> Tensor:
        return torch.ones(shape, dtype=leaf.work_dtype, device="cpu")  # meta operations would import dynamo

    state = {slot: blank(*size) for slot in stage.state}
    hyper = {name: blank() for name in stage.keywords(dict.fromkeys(stage.hyper_names, 0.5))}
    inputs = {"update": blank(*size), "param": blank(*size), "count": blank(), "row_scale": blank(*size)}
    inputs |= {f"state.{k}": v for k, v in state.items()} | {f"hyper.{k}": v for k, v in hyper.items()}
    row_scale = inputs["row_scale"] if stage.by_row else None
    view = _WatchedView(LeafView(inputs["param"], inputs["count"], leaf.shape, leaf.dtype, matrix_shape, row_scale))
    try:
        with _Recorder(inputs, where) as recorder:
            result = stage.rule(inputs["update"], dict(state), view, **hyper, **stage.options)
    except (TypeError, RuntimeError, LookupError) as error:
        raise ValueError(
            f"{where} failed on a trial slice: {error}. Its form is rule(update, state, leaf, **keywords)."
        ) from error

    is_pair = isinstance(result, tuple) and len(result) == 2
    if not (is_pair and isinstance(result[1], Mapping) and set(result[1]) == set(state)):
        raise ValueError(f"{where} must return (update, state), where state is a dict with the keys {list(state)}.")
    outputs = {"update": result[0]} | {f"state.{slot}": result[1][slot] for slot in state}
    for name, output in outputs.items():
        if not isinstance(output, Tensor) or output.shape != size:
            raise ValueError(f"{where} returns as {name} something other than a tensor of the update's shape.")
    formula = Formula(tuple(recorder.ops), {name: recorder.value(output) for name, output in outputs.items()})
    return Trace(formula, reads_shape=bool(view.read & {"shape", "matrix_shape"}))
