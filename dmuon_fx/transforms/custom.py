"""The constructors for users' own transforms."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper, vectors
from ..plan.matrices import Matrices, check_matrices
from ..plan.reductions import squares
from ..plan.stages import (
    WITHIN_MATRIX,
    Elementwise,
    Labels,
    LeafView,
    Matrixwise,
    Opaque,
    Reduction,
    RowGroups,
    Sums,
    Tensors,
)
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
    slots = dict(state) if isinstance(state, Mapping) else dict.fromkeys(_names(state))
    if "count" in slots:
        raise ValueError("the state name 'count' is taken. Read leaf.count, or choose another name.")
    for slot, dtype in slots.items():
        if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise ValueError(
                f"state[{slot!r}] is {dtype!r}. Give a floating-point dtype or None; state starts at zero."
            )
    hyper, options = _split(keywords)
    return Transform((Elementwise(name=_name(name, rule), rule=rule, state=slots, options=options, hyper=hyper),))


def _scale(update: Tensor, leaf: LeafView, scale: Tensor) -> Tensor:
    return update * scale


def reduction(
    terms: Callable[[Tensor, LeafView], Tensors],
    rule: Callable[..., tuple[Tensors, Tensors]],
    apply: Callable[..., Tensor] = _scale,
    *,
    over: str | RowGroups = "leaf",
    segments: Labels | None = None,
    matrices: Matrices = None,
    coefficients: Iterable[str] = ("scale",),
    state: Iterable[str] = (),
    records: bool = False,
    traced: bool = False,
    final: bool = False,
    name: str | None = None,
    **keywords: Hyper | Mapping[str, Tensor],
) -> Transform:
    """A stage that sums elementwise terms, and then changes the update by coefficients that follow from the sums.

    `terms(update, leaf)` returns a dict of elementwise tensors. They are summed `over` each "row", "column", "matrix"
    or "leaf", or over each label of `segments`. `rule(sums, state, **keywords) -> (coefficients, state)` takes dicts of
    such sums, and `apply(update, leaf, **coefficients)` ends the stage; by default it multiplies by `scale`.

    `coefficients` and `state` name the dicts' keys. A coefficient named "skip" is a vote to skip the whole step. With
    `records`, the state is written on a skipped step too. With `final`, no learning rate may follow the stage.
    A rule that treats each sum by itself may be `traced` into a kernel. docs/writing-transforms.md has the rest.
    """
    if not (callable(over) or over in ("leaf", *WITHIN_MATRIX)):
        raise ValueError(
            f'over is {over!r}. Choose "row", "column", "long side", "matrix" or "leaf"; for labels, pass segments=.'
        )
    if segments is not None and over != "leaf":
        raise ValueError(f"segments= adds up whole leaves, but over is {over!r}. Leave one of them out.")
    if matrices is not None and over not in WITHIN_MATRIX:
        raise ValueError(
            f'matrices= has no effect where over is {over!r}. Choose "row", "column", "long side" or "matrix".'
        )
    state = _names(state)
    if callable(over) and state:
        raise ValueError("a reduction over groups of rows keeps no state. Leave state= out, or sum over rows.")
    joined = {key: vectors(key, value) for key, value in keywords.items() if isinstance(value, Mapping)}
    stage = Reduction(
        name=_name(name, rule),
        terms=terms,
        rule=rule,
        apply=apply,
        over=over,
        segments=snapshot(segments),
        matrices=check_matrices(matrices),
        coefficients=_names(coefficients),
        state=state,
        records=bool(records),
        traced=bool(traced),
        final=bool(final),
        hyper={key: joined[key] if key in joined else check_hyper(key, value) for key, value in keywords.items()},  # type: ignore[arg-type]
        vectors={key: sum([length for _, length in value.lengths]) for key, value in joined.items()},
    )
    return Transform((stage,))


def normwise(
    rule: Callable[..., Tensor], *, segments: Labels | None = None, name: str | None = None, **keywords: Hyper
) -> Transform:
    """A stage that scales each leaf by its entry of `rule(norms, **keywords)`.

    `norms` is a float64 vector: the global L2 norm of each leaf, or of each label if `segments` is given.
    """
    name = _name(name, rule)
    return reduction(squares, _ByNorms(rule, name), segments=segments, name=name, **_wrapped(keywords))


def rowwise(
    rule: Callable[..., tuple[Tensor, Tensors]],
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
    name = _name(name, rule)
    by_rows = _ByRows(rule, name)
    return reduction(squares, by_rows, over="row", state=state, matrices=matrices, name=name, **_wrapped(keywords))


# These wrap a user's rule as dataclasses, so that a chain built again equals the first and finds its plan.


@dataclass(frozen=True)
class _ByNorms:
    rule: Callable[..., Tensor]
    name: str

    def __call__(self, sums: Sums, state: Tensors, **keywords: Tensor) -> tuple[Tensors, Tensors]:
        scales = self.rule(sums.root("squares"), **_unwrapped(keywords))
        if not isinstance(scales, Tensor) or scales.shape not in ((), sums["squares"].shape):
            raise ValueError(f"normwise stage {self.name!r} must return a tensor with a scale for each of its norms.")
        return {"scale": scales}, {}


@dataclass(frozen=True)
class _ByRows:
    rule: Callable[..., tuple[Tensor, Tensors]]
    name: str

    def __call__(self, sums: Sums, state: Tensors, **keywords: Tensor) -> tuple[Tensors, Tensors]:
        try:
            result = self.rule(norms := sums.root("squares"), dict(state), sums.size, **_unwrapped(keywords))
        except (TypeError, LookupError) as error:
            raise ValueError(
                f"rowwise stage {self.name!r} failed: {error}. Its form is rule(norms, state, cols, **keywords)."
            ) from error
        scales, new = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        is_state = isinstance(new, Mapping) and new.keys() == state.keys()
        if not (is_state and all(isinstance(x, Tensor) and x.shape == norms.shape for x in (scales, *new.values()))):  # type: ignore[union-attr]
            raise ValueError(
                f"rowwise stage {self.name!r} must return (scales, state), where state is a dict with the keys "
                f"{list(state)} and every tensor has the shape of norms."
            )
        return {"scale": result[0]}, result[1]


def _wrapped(keywords: Mapping[str, Hyper]) -> dict[str, Any]:
    """A wrapped rule's keywords may have the names of `reduction`'s own, and its `lr` is not the step's."""
    return {f"rule.{key}": check_hyper(key, value) for key, value in keywords.items()}


def _unwrapped(keywords: Tensors) -> Tensors:
    return {key.removeprefix("rule."): value for key, value in keywords.items()}


def matrixwise(
    fn: Callable[..., Any],
    *,
    state: Callable[[int, int], Tensors] | None = None,
    matrices: Matrices = None,
    name: str | None = None,
    **keywords: Any,
) -> Transform:
    """A stage that maps batches `[matrices, rows, cols]` of whole matrices through `fn(batch, **keywords)`.

    `state(rows, cols)` returns one matrix's first state, as a dict of tensors. With it, the function is
    `fn(batch, state, **keywords) -> (batch, state)`, and each state tensor has the batch's first dimension in front.
    Keywords are as for `elementwise`.
    """
    if not (state is None or callable(state)):
        raise TypeError(f"state is {state!r}. Pass a function from rows and cols to a dict of one matrix's tensors.")
    hyper, options = _split(keywords)
    stage = Matrixwise(
        name=_name(name, fn),
        fn=fn,
        identity=fn,
        init=state,
        matrices=check_matrices(matrices),
        hyper=hyper,
        options=options,
    )
    return Transform((stage,))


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


def _split(keywords: Mapping[str, Any]) -> tuple[dict[str, Hyper], dict[str, Any]]:
    """The live keywords, and those that a rule may branch on."""
    options = {key: value for key, value in keywords.items() if value is None or isinstance(value, (bool, str))}
    return {key: check_hyper(key, value) for key, value in keywords.items() if key not in options}, options


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _name(name: str | None, fn: Callable[..., Any]) -> str:
    if not callable(fn):
        raise TypeError(f"{fn!r} is not callable. Pass the stage's function first.")
    return name or getattr(fn, "__name__", type(fn).__name__).strip("<>")
