"""The constructors for users' own transforms."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.matrices import Matrices, check_matrices
from ..plan.stages import Elementwise, Labels, Matrixwise, Normwise, Opaque, Rowwise
from ..plan.tree import PyTree
from ..runtime.transform import Transform
from .combine import snapshot


def elementwise(
    rule: Callable[..., tuple[Tensor, Mapping[str, Tensor]]],
    *,
    state: Iterable[str] | Mapping[str, torch.dtype | None] = (),
    name: str | None = None,
    **keywords: Any,
) -> Transform:
    """A stage from the pure function `rule(update, state, leaf, **keywords) -> (update, state)`.

    The rule may be given any slice of a leaf, and merges with its neighbours into one kernel. `state` names tensors of
    the leaf's shape that start at zero, or maps those names to the dtypes they are stored in. Numbers, 0-d tensors and
    schedules among `keywords` reach the rule as live 0-d tensors; bools, strings and None reach it as they are.
    """
    slots = dict(state) if isinstance(state, Mapping) else dict.fromkeys([state] if isinstance(state, str) else state)
    if "count" in slots:
        raise ValueError("the state name 'count' is taken. Read leaf.count, or choose another name.")
    for slot, dtype in slots.items():
        if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise ValueError(
                f"state[{slot!r}] is {dtype!r}. Give a floating-point dtype or None; state starts at zero."
            )
    options = {key: value for key, value in keywords.items() if value is None or isinstance(value, bool | str)}
    hyper = {key: check_hyper(key, value) for key, value in keywords.items() if key not in options}
    stage = Elementwise(
        name=_name(name, rule), rule=rule, state=slots, options=options, hyper=hyper, applies_lr="lr" in hyper
    )
    return Transform((stage,))


def normwise(
    rule: Callable[..., Tensor], *, segments: Labels | None = None, name: str | None = None, **keywords: Hyper
) -> Transform:
    """A stage that scales each leaf by its entry of `rule(norms, **keywords)`.

    `norms` is a float64 vector: the global L2 norm of each leaf, or of each label if `segments` is given.
    """
    hyper = {key: check_hyper(key, value) for key, value in keywords.items()}
    return Transform((Normwise(name=_name(name, rule), rule=rule, segments=snapshot(segments), hyper=hyper),))


def rowwise(
    rule: Callable[..., tuple[Tensor, Mapping[str, Tensor]]],
    *,
    state: Iterable[str] = (),
    matrices: Matrices = None,
    name: str | None = None,
    **keywords: Hyper,
) -> Transform:
    """A stage that scales each row of each matrix, by `rule(norms, state, cols, **keywords) -> (scales, state)`.

    `norms` is float64 `[matrices, rows]`: the rows' L2 norms, for a batch of whole matrices with `cols` columns.
    `state` names tensors of that shape, which start at zero. Without `matrices`, leaves are read as the matrixwise
    stage before it read them.
    """
    stage = Rowwise(
        name=_name(name, rule),
        rule=rule,
        state=(state,) if isinstance(state, str) else tuple(state),
        matrices=check_matrices(matrices),
        hyper={key: check_hyper(key, value) for key, value in keywords.items()},
    )
    return Transform((stage,))


def matrixwise(fn: Callable[[Tensor], Tensor], *, matrices: Matrices = None, name: str | None = None) -> Transform:
    """A stage that maps batches `[..., rows, cols]` of whole matrices through `fn`, which keeps the shape."""
    return Transform((Matrixwise(name=_name(name, fn), fn=fn, identity=fn, matrices=check_matrices(matrices)),))


def from_functions(
    init: Callable[[PyTree], PyTree],
    update: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]],
    *,
    name: str = "from_functions",
) -> Transform:
    """A stage from optax-style `init(params) -> state` and `update(updates, state, params) -> (updates, state)`.

    It runs unfused. Inside a partition, its trees are flat dicts from path to leaf.
    """
    return Transform((Opaque(name=name, init=init, update=update),))


def _name(name: str | None, fn: Callable[..., Any]) -> str:
    if not callable(fn):
        raise TypeError(f"{fn!r} is not callable. Pass the stage's function first.")
    return name or getattr(fn, "__name__", type(fn).__name__).strip("<>")
