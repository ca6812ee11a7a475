"""The kinds of stage that transforms are made of.

Two stages are equal when they differ at most in their hyperparameters' values, so one plan serves both.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..polar import Schedule
from .hyper import Hyper, Scalar
from .layout import RankGroup
from .matrices import MatrixView
from .tree import PyTree

Labels: TypeAlias = Callable[[str, Tensor], str] | PyTree


@dataclass(frozen=True)
class LeafView:
    """What an elementwise rule may know of its leaf."""

    param: Tensor
    """The matching slice of the parameter, in the update's dtype."""
    count: Tensor
    """How many steps this stage has taken on this leaf: 0-d, in the update's dtype."""
    shape: torch.Size
    """The whole leaf's shape, whatever slice the rule is given."""
    dtype: torch.dtype
    """The parameter's own dtype."""
    matrix_shape: tuple[int, int] | None = None
    """Rows and columns of the matrix that the slice belongs to, for a stage that takes `matrices`."""
    row_scale: Tensor | None = None
    """The scale of each element's row, where a stage that scales rows applies them."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    hyper: Mapping[str, Hyper] = field(default_factory=dict, compare=False)
    hyper_names: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "hyper_names", tuple(self.hyper))


@dataclass(frozen=True, kw_only=True)
class Elementwise(Stage):
    """`rule(update, state, leaf, **hyper, **options) -> (update, state)` on any slice of one leaf."""

    rule: Callable[..., tuple[Tensor, Mapping[str, Tensor]]]
    state: Mapping[str, torch.dtype | None] = field(default_factory=dict)
    """Each slot's dtype; None is the update's."""
    options: Mapping[str, Any] = field(default_factory=dict)
    derive: Callable[..., Mapping[str, Scalar]] | None = None
    """Turns the hyperparameters into the rule's keywords before they are rounded to the update's dtype."""
    matrices: Mapping[str, MatrixView] | None = None
    """Set if the rule reads `leaf.matrix_shape`. Empty means as the leaf's last matrixwise stage read it."""
    applies_lr: bool = False
    """The chain's result is a step, so 16-bit parameters get a compensation buffer."""
    idle_at_zero: str | None = None
    """A hyperparameter at whose zero the stage does nothing, and so needs no `params`."""
    by_row: bool = False
    """The planner made it to apply another stage's row scales. It shares that stage's position, but no keyword."""

    def keywords(self, hyper: Mapping[str, Scalar]) -> Mapping[str, Scalar]:
        if self.by_row:
            return {}
        return self.derive(**hyper) if self.derive else hyper


@dataclass(frozen=True, kw_only=True)
class Normwise(Stage):
    """`rule(norms, **hyper) -> scales`, with one entry for each segment."""

    rule: Callable[..., Tensor]
    segments: Labels | None = None
    """None makes each leaf its own segment."""
    per_segment: str | None = None
    """If set, `hyper` is keyed by label, and the rule gets it as one vector under this keyword."""
    records: bool = False
    """Keep each segment's last norm and coefficient in the state."""
    replayable: bool = False
    """The rule is a fixed list of device operations, which a CUDA graph can hold."""

    def checked(self, scales: object, norms: Tensor) -> Tensor:
        if not isinstance(scales, Tensor) or scales.shape not in ((), norms.shape):
            raise ValueError(f"normwise stage {self.name!r} must return a tensor with a scale for each of its norms.")
        return scales if scales.ndim else scales.expand(norms.shape)


@dataclass(frozen=True, kw_only=True)
class Matrixwise(Stage):
    """`fn([batch, rows, cols]) -> [batch, rows, cols]` on whole matrices."""

    fn: Callable[[Tensor], Tensor] = field(compare=False)
    identity: Schedule | Callable[[Tensor], Tensor]
    """What `fn` computes: a schedule, which the kernels can run without `fn`, or else `fn` itself."""
    matrices: Mapping[str, MatrixView] = field(default_factory=dict)

    def checked(self, output: object, batch: Tensor, path: str) -> Tensor:
        if not isinstance(output, Tensor) or output.shape != batch.shape:
            raise ValueError(
                f"matrixwise stage {self.name!r}, on leaf {path!r}, must return a tensor of its "
                f"input's shape {tuple(batch.shape)}."
            )
        return output


@dataclass(frozen=True, kw_only=True)
class Rowwise(Stage):
    """`rule(norms, state, cols, **hyper) -> (scales, state)`, on `[matrices, rows]` of like matrices."""

    rule: Callable[..., tuple[Tensor, Mapping[str, Tensor]]]
    state: tuple[str, ...] = ()
    matrices: Mapping[str, MatrixView] = field(default_factory=dict)
    """Empty means as the leaf's last matrixwise stage read it."""

    def checked(self, result: Any, norms: Tensor) -> tuple[Tensor, Mapping[str, Tensor]]:
        scales, state = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        if not (
            isinstance(state, Mapping)
            and set(state) == set(self.state)
            and all(isinstance(x, Tensor) and x.shape == norms.shape for x in (scales, *state.values()))
        ):
            raise ValueError(
                f"rowwise stage {self.name!r} must return (scales, state), where state is a dict with the keys "
                f"{list(self.state)} and every tensor has the shape of norms."
            )
        return result  # type: ignore[no-any-return]


@dataclass(frozen=True, kw_only=True)
class Lookup(Stage):
    """Ends some leaves' steps with an elementwise rule whose `leaf.row_scale` comes from a table."""

    vectors: tuple[str, ...]
    """The hyperparameters that are vectors. Where ranks differ, the largest value counts."""
    table: Callable[..., Tensor]
    """From those, end to end, and the other hyperparameters as keywords."""
    entries: Callable[[Mapping[str, torch.Size | None]], Mapping[str, np.ndarray]]
    """From each path's shape (None without a tensor) to the leaves to scale, with each row's place in the table."""
    apply: Callable[..., tuple[Tensor, Mapping[str, Tensor]]]


@dataclass(frozen=True, kw_only=True)
class Opaque(Stage):
    """An optax-style pair of functions over the whole tree."""

    init: Callable[[PyTree], PyTree]
    update: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]


@dataclass(frozen=True, kw_only=True)
class Guard(Stage):
    """Anywhere in a chain, makes a non-finite raw gradient skip the whole step."""


@dataclass(frozen=True, kw_only=True)
class Freeze(Stage):
    """Ends its leaves' way through the chain: their updates are zero."""


@dataclass(frozen=True, kw_only=True)
class Replicas(Stage):
    """Anywhere in a chain, says that every rank of a group holds the same plain tensors."""

    group: RankGroup


@dataclass(frozen=True)
class Partition:
    branches: tuple[tuple[str, tuple["Node", ...]], ...]
    labels: Labels


Node: TypeAlias = Stage | Partition


def flat_stages(nodes: tuple[Node, ...]) -> list[Stage]:
    """Every stage, depth first. Plans refer to stages by their place in this list."""
    stages: list[Stage] = []
    for node in nodes:
        if isinstance(node, Partition):
            for _, branch in node.branches:
                stages += flat_stages(branch)
        else:
            stages.append(node)
    return stages


def map_stages(nodes: tuple[Node, ...], change: Callable[[int, Stage], Node]) -> tuple[Node, ...]:
    """The chain with `change(position, stage)` in place of each stage."""
    positions = count()
    return _map(nodes, lambda node: node if isinstance(node, Partition) else change(next(positions), node))


def map_labels(nodes: tuple[Node, ...], change: Callable[[Labels], Labels]) -> tuple[Node, ...]:
    """The chain with `change(labels)` in place of each partition's labels and each stage's segments."""

    def changed(node: Node) -> Node:
        if isinstance(node, Partition):
            return replace(node, labels=change(node.labels))
        return replace(node, segments=change(node.segments)) if isinstance(node, Normwise) else node

    return _map(nodes, changed)


def _map(nodes: tuple[Node, ...], change: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Depth first, and a partition after its branches."""

    def inside(node: Node) -> Node:
        if not isinstance(node, Partition):
            return node
        return replace(node, branches=tuple((label, _map(branch, change)) for label, branch in node.branches))

    return tuple(change(inside(node)) for node in nodes)
