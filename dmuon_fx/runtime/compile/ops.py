"""A step that nothing differentiates or batches, as one opaque operator.

At run time the operator takes the ordinary step, kernels included, so the compiler never sees the leaves' arithmetic.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from ...modes import carries_derivative, is_traced, is_transformed
from ...plan.state import State
from ...plan.tree import PyTree, flatten, leaf_paths, work_dtype
from .. import call
from ..binding import FlatCall
from ..checks import Target
from ..memory import check_apart_in_trace
from .treespec import Splitter, fold, join

# The compiler takes an operator's results to start on a multiple of this many bytes.
_ALIGNMENT = 16

STEPS: dict[str, Target] = {"update": None, "update_": "grads", "step_": "params"}
"""The methods of a `Transform` that an operator can stand for, and what each writes."""

type _Transform = Any  # its module imports this package


class _Layout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.size, self.stride, dtype=self.dtype, device=self.device)


class _Recorded:
    """All of a call but its tensors, which `splitter` takes in the order state, written tree, other tree, chain."""

    def __init__(self, splitter: Splitter, transform: _Transform, trees: dict[str, PyTree], written: Target) -> None:
        order = ("state", "grads", "params") if written == "grads" else ("state", "params", "grads")
        flat = {name: flatten(trees[name]) for name in order}
        self._written, self._types = written, splitter.types
        # A step writes into the lists of leaves, so those must not fold.
        self._trees = {name: (splitter.split(leaves), spec) for name, (leaves, spec) in flat.items()}
        self._chain = [
            fold(splitter.split(x), splitter.types) for x in (transform.nodes, call.hyper_of(transform.stages))
        ]
        self._has_params = trees["params"] is not None

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """The updates, then the state."""
        nodes, hyper = (join(part, self._types, tensors) for part in self._chain)
        trees = {name: (join(leaves, self._types, tensors), spec) for name, (leaves, spec) in self._trees.items()}
        grads, state, params = trees["grads"], trees["state"], trees["params"] if self._has_params else None
        with torch.no_grad():
            call.run_flat(FlatCall(nodes, grads, state, params), hyper, self._written)
        return [x for x in grads[0] + state[0] if x is not None]


_steps: dict[str, tuple[_Recorded, list[_Layout]]] = {}

# A step keeps tables and graphs of its own between calls, which may not live in a compiled graph's memory pool.
_TAGS = (torch.Tag.cudagraph_unsafe,)
torch.library.define("dmuon_fx::update", "(str key, Tensor[] tensors) -> Tensor[]", tags=_TAGS)
torch.library.define("dmuon_fx::step_", "(str key, Tensor(a!)[] written, Tensor[] read) -> ()", tags=_TAGS)


def as_operator(fn: Callable[..., Any]) -> Callable[..., Any]:
    """What to record for `fn`: an operator where one can stand for it, or else its own operations."""
    if fn.__name__ not in STEPS or not is_traced() or is_transformed():
        return fn
    written = STEPS[fn.__name__]
    return partial(_record_in_place, written) if written else _record_update


def _record_update(self: _Transform, grads: PyTree, state: State, params: PyTree = None) -> tuple[PyTree, State]:
    if any(map(carries_derivative, _tensors((self, call.hyper_of(self.stages), grads, state)))):
        return self.update(grads, state, params)
    param_of = _by_path(params)
    layouts = [_layout(grad, work_dtype(param_of.get(path, grad).dtype)) for path, grad in _by_path(grads).items()] + [
        _layout(value, value.dtype) for value in flatten(state)[0] if isinstance(value, Tensor)
    ]
    key, tensors = _register(layouts, self, {"grads": grads, "state": state, "params": params}, None)
    results = iter(torch.ops.dmuon_fx.update(key, [tensor.detach() for tensor in tensors]))
    leaves, tree = flatten((grads, state))
    return tree.unflatten(next(results) if isinstance(leaf, Tensor) else leaf for leaf in leaves)  # type: ignore[return-value]


@torch.library.impl("dmuon_fx::update", "default")
def _update(key: str, tensors: list[Tensor]) -> list[Tensor]:
    step, layouts = _steps[key]
    results = step.run(tensors)
    # The compiler owns each result's memory and relies on its layout, but a step may hand back an argument.
    taken = set(map(Tensor.data_ptr, tensors))
    for i, (result, layout) in enumerate(zip(results, layouts, strict=True)):
        address = result.data_ptr()
        if address in taken or address % _ALIGNMENT or result.stride() != layout.stride:
            results[i] = layout.empty().copy_(result)
        elif result.untyped_storage().nbytes() > result.nbytes:
            # A slice of a shared allocation: give it a storage of its own, without a copy.
            results[i] = from_dlpack(to_dlpack(result))
        taken.add(address)
    return results


@torch.library.register_fake("dmuon_fx::update")
def _(key: str, tensors: list[Tensor]) -> list[Tensor]:
    return [layout.empty() for layout in _steps[key][1]]


def _record_in_place(written: Target, self: _Transform, grads: PyTree, state: State, params: PyTree = None) -> None:
    if written == "grads":
        check_apart_in_trace({f"grads leaf {path!r}": x for path, x in _by_path(grads).items()})
    elif params is None:
        return self.step_(grads, state, params)  # which refuses
    key, tensors = _register([], self, {"grads": grads, "state": state, "params": params}, written)
    count = len(_tensors((state, grads if written == "grads" else params)))
    with torch.no_grad():
        torch.ops.dmuon_fx.step_(key, tensors[:count], tensors[count:])


@torch.library.impl("dmuon_fx::step_", "default")
def _step(key: str, written: list[Tensor], read: list[Tensor]) -> None:
    _steps[key][0].run(written + read)


@torch.library.register_fake("dmuon_fx::step_")
def _(key: str, written: list[Tensor], read: list[Tensor]) -> None:
    return None


def _register(layouts: list[_Layout], *arguments: Any) -> tuple[str, list[Tensor]]:
    # Inductor's cache on disk outlives this table. Another process finds its own step under the number, so the key has
    # only to fix what the cached code assumes: the results' layouts.
    key = f"{len(_steps)}-{hashlib.sha256(repr(layouts).encode()).hexdigest()[:16]}"
    splitter = Splitter()
    _steps[key] = (_Recorded(splitter, *arguments), layouts)
    return key, splitter.values


def _layout(like: Tensor, dtype: torch.dtype) -> _Layout:
    return _Layout(tuple(like.shape), tuple(map(int, torch.empty_like(like).stride())), dtype, like.device)


def _tensors(value: Any) -> list[Tensor]:
    splitter = Splitter()
    splitter.split(value)
    return splitter.values


def _by_path(tree: PyTree) -> dict[str, Tensor]:
    values, spec = flatten(tree)
    return {path: value for path, value in zip(leaf_paths(spec), values, strict=True) if isinstance(value, Tensor)}
