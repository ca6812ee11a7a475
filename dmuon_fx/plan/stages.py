"""The stages that transforms are made of: elementwise, reduction and matrixwise.

Beside those, an `Opaque` stage runs a user's functions on whole trees, and a `Marker` computes nothing.
Two stages are equal when they differ at most in their hyperparameters' values, so one plan serves both.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..polar import Schedule
from .hyper import Hyper, Scalar
from .layout import RankGroup
from .matrices import Views
from .tree import PyTree

type Labels = Callable[[str, Tensor], str] | PyTree
type Tensors = Mapping[str, Tensor]
type RowGroups = Callable[[Mapping[str, torch.Size | None]], Mapping[str, np.ndarray]]
"""From each path's shape (None without a tensor) to the leaves that take part, with a group number for each row."""

WITHIN_MATRIX = ("row", "column", "long side", "matrix")
SKIP = "skip"
"""The coefficient by which a reduction votes to skip the step."""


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
    differentiated: bool = False
    """A derivative may flow through this step. The rule's values must not depend on it."""


class Sums(dict[str, Tensor]):
    """What a reduction's rule gets: each term's sums by its name, in float64 where the device has it."""

    def __init__(self, sums: Tensors, size: int | Tensor, names: Sequence[str], differentiated: bool = False) -> None:
        super().__init__(sums)
        self.size = size
        """How many elements each sum has: an int or, except for rows and columns, a tensor like the sums."""
        self.names = names
        """Each sum's path or label, for sums over leaves."""
        self.examples: Mapping[str, str] = {}
        """In the trial call that `init` makes, a leaf's path for each label, so that an error can name it."""
        self._differentiated = differentiated

    def matrix_total(self, values: Tensor) -> Tensor:
        """For sums over rows or columns, the total of `values` over each matrix. A traced rule may call it too."""
        return values.sum(-1, keepdim=True)

    def root(self, name: str) -> Tensor:
        """The square root of a term's sums, with a derivative of zero at zero."""
        if not self._differentiated:
            return self[name].sqrt()
        zero = self[name] == 0
        return (self[name] + zero).sqrt() * ~zero


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    hyper: Mapping[str, Hyper] = field(default_factory=dict, compare=False)
    hyper_names: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "hyper_names", tuple(self.hyper))

    def keywords(self, hyper: Mapping[str, Scalar]) -> Mapping[str, Scalar]:
        return hyper

    @property
    def applies_lr(self) -> bool:
        """Its result is a step, so 16-bit parameters get a compensation buffer."""
        return "lr" in self.hyper_names

    @property
    def couples_leaves(self) -> bool:
        """Whether its result for one leaf may depend on another."""
        return False


@dataclass(frozen=True, kw_only=True)
class Elementwise(Stage):
    """`rule(update, state, leaf, **hyper, **options) -> (update, state)` on any slice of one leaf."""

    rule: Callable[..., tuple[Tensor, Tensors]]
    state: Mapping[str, torch.dtype | None] = field(default_factory=dict)
    """Each slot's dtype; None is the update's."""
    options: Mapping[str, Any] = field(default_factory=dict)
    derive: Callable[..., Mapping[str, Scalar]] | None = None
    """Turns the hyperparameters into the rule's keywords before they are rounded to the update's dtype."""
    matrices: Views | None = None
    """Set if the rule reads `leaf.matrix_shape`. Empty means as the leaf's last matrixwise stage read it."""
    idle_at_zero: str | None = None
    """A hyperparameter at whose zero the stage does nothing, and so needs no `params`."""

    def keywords(self, hyper: Mapping[str, Scalar]) -> Mapping[str, Scalar]:
        return self.derive(**hyper) if self.derive else hyper


@dataclass(frozen=True, kw_only=True)
class Reduction(Stage):
    """Sums `terms(update, leaf)`, takes them through `rule(sums, state, **hyper) -> (coefficients, state)`, and ends
    with `apply(update, leaf, **coefficients)`."""

    terms: Callable[[Tensor, LeafView], Tensors]
    rule: Callable[..., tuple[Tensors, Tensors]]
    apply: Callable[..., Tensor]
    over: str | RowGroups
    segments: Labels | None = None
    """Over leaves, adds up those with one label."""
    coefficients: tuple[str, ...]
    state: tuple[str, ...] = ()
    records: bool = False
    """The state is written on a skipped step too."""
    matrices: Views = field(default_factory=dict)
    """Empty means as the leaf's last matrixwise stage read it."""
    traced: bool = False
    """The rule is elementwise in the sums, so kernels may run its trace."""
    final: bool = False
    """It acts on the finished step, so no learning rate may follow."""
    vectors: Mapping[str, int] = field(default_factory=dict)
    """The hyperparameters that are vectors, with their lengths. Where ranks differ, the largest value counts."""

    @property
    def couples_leaves(self) -> bool:
        return self.over not in WITHIN_MATRIX

    @property
    def applied(self) -> tuple[str, ...]:
        """The coefficients that `apply` gets."""
        return tuple(name for name in self.coefficients if name != SKIP)

    def call(
        self, sums: Sums, state: Tensors, keywords: Tensors, shape: tuple[int, ...]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The rule's results, checked and broadcast to the sums' `shape`."""
        result = self.rule(sums, state, **keywords)
        pair = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        if all(_has_tensors(x, names) for x, names in zip(pair, (self.coefficients, self.state), strict=True)):
            try:
                first, second = ({k: x if x.shape == shape else x.expand(shape) for k, x in y.items()} for y in result)
                return first, second
            except RuntimeError:
                pass
        raise ValueError(
            f"reduction stage {self.name!r} must return (coefficients, state): dicts with the keys "
            f"{list(self.coefficients)} and {list(self.state)}, whose tensors have the sums' shape {tuple(shape)}."
        )


@dataclass(frozen=True, kw_only=True)
class Matrixwise(Stage):
    """`fn(batch, **hyper)` on whole matrices `[batch, rows, cols]`, or `fn(batch, state, **hyper)` if it has `init`."""

    fn: Callable[..., Any] = field(compare=False)
    identity: Schedule | Callable[..., Any]
    """What `fn` computes: a schedule, which the kernels can run without `fn`, or else `fn` itself."""
    matrices: Views = field(default_factory=dict)
    init: Callable[[int, int], Tensors] | None = None
    """One matrix's first state, from its rows and columns."""
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def schedule(self) -> Schedule | None:
        return self.identity if isinstance(self.identity, Schedule) else None

    def call(self, batch: Tensor, state: Tensors, keywords: Tensors, path: str) -> tuple[Tensor, Tensors]:
        """The function's results, checked."""
        new: Any
        if self.init is None:
            output, new = self.fn(batch, **keywords, **self.options), {}
        else:
            result = self.fn(batch, dict(state), **keywords, **self.options)
            output, new = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        where = f"matrixwise stage {self.name!r}, on leaf {path!r},"
        if not _has_tensors(new, state) or any(new[name].shape != x.shape for name, x in state.items()):
            shapes = {name: tuple(x.shape) for name, x in state.items()}
            raise ValueError(f"{where} must return (update, state), where state is a dict of the shapes {shapes}.")
        if not isinstance(output, Tensor) or output.shape != batch.shape:
            raise ValueError(f"{where} must return a tensor of its input's shape {tuple(batch.shape)}.")
        return output, new


def _has_tensors(value: Any, names: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == set(names) and all(map(torch.is_tensor, value.values()))


@dataclass(frozen=True, kw_only=True)
class Opaque(Stage):
    """An optax-style pair of functions over the whole tree."""

    init: Callable[[PyTree], PyTree]
    update: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]

    @property
    def couples_leaves(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Marker(Stage):
    """Says something about the step, and computes nothing."""

    partial_tree: ClassVar[bool] = False
    """Other ranks hold other leaves, so a pattern need not match here."""


@dataclass(frozen=True, kw_only=True)
class Guard(Marker):
    """Anywhere in a chain, makes a non-finite raw gradient skip the whole step."""


@dataclass(frozen=True, kw_only=True)
class Freeze(Marker):
    """Ends its leaves' way through the chain: their updates are zero."""


@dataclass(frozen=True, kw_only=True)
class Replicas(Marker):
    """Anywhere in a chain, says that every rank of a group holds the same plain tensors."""

    group: RankGroup


@dataclass(frozen=True)
class Partition:
    branches: tuple[tuple[str, tuple["Node", ...]], ...]
    labels: Labels


type Node = Stage | Partition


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
        return replace(node, segments=change(node.segments)) if isinstance(node, Reduction) else node

    return _map(nodes, changed)


def _map(nodes: tuple[Node, ...], change: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Depth first, and a partition after its branches."""

    def inside(node: Node) -> Node:
        if not isinstance(node, Partition):
            return node
        return replace(node, branches=tuple((label, _map(branch, change)) for label, branch in node.branches))

    return tuple(change(inside(node)) for node in nodes)
