"""What a step will do, as data. A plan depends on a chain's structure and a tree's metadata, never on values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import optree
import torch
from torch import Tensor

from ..kernels.pointwise.formula import Formula
from .layout import RankGroup
from .lines import Lines
from .matrices import Block, MatrixView
from .stages import Elementwise, Lookup, Matrixwise, Normwise, Opaque, Rowwise
from .tree import Leaf

# The first entries of every plan's `slots`.
FORMAT, COUNT, SKIPPED = range(3)


@dataclass(frozen=True)
class Slot:
    """One tensor of the state, at `state[key[0]][key[1]]...`."""

    key: tuple[str, ...]
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    like: int | None = None
    """The leaf whose shape and placement it has, if any."""


@dataclass(frozen=True)
class Part:
    """Rows `start:stop` of the leaf's local tensor, over which a rule has one formula. A shard may have none."""

    start: int
    stop: int
    matrix_shape: tuple[int, int] | None
    formula: Formula


@dataclass(frozen=True)
class ElementwiseUse:
    """An elementwise stage on one leaf."""

    position: int
    stage: Elementwise
    slots: Mapping[str, int]
    count_slot: int | None
    parts: tuple[Part, ...]
    lines: Lines | None = None
    """Set if the rule reads `leaf.row_scale`: the leaf's place among the scales of the stage at `position`."""

    @cached_property
    def reads_param(self) -> bool:
        return any("param" in part.formula.inputs for part in self.parts)

    @cached_property
    def aliased(self) -> set[str]:
        """The state for which the rule may return a tensor that it was given, or also returns as something else."""
        formula = self.parts[0].formula
        views = {op.result: op.args[0] for op in formula.ops if op.name in ("alias", "detach")}
        outputs = [views.get(value.name, value) for value in formula.outputs.values()]
        state = {name: formula.outputs[f"state.{name}"] for name in self.slots}
        return {
            name for name, x in state.items() if x.name in formula.inputs or x.name in views or outputs.count(x) > 1
        }


@dataclass(frozen=True)
class MatrixwiseUse:
    """A matrixwise stage on one leaf."""

    position: int
    stage: Matrixwise
    view: MatrixView
    blocks: tuple[Block, ...]
    """Those that lie whole on this rank and on no other, in rows of the local tensor."""
    travelling: tuple[Block, ...] = ()
    """Those that several ranks hold, in rows of the whole leaf. They are the same on every rank."""
    global_blocks: tuple[Block, ...] = ()
    """How the whole leaf is read."""


@dataclass(frozen=True)
class Fusion:
    """What happens to one leaf between two reads of its whole update."""

    leaf: Leaf
    scale: tuple[int, int] | None = None
    """A normwise stage's position and the leaf's segment in it: the update is first multiplied by that scale."""
    before: tuple[ElementwiseUse, ...] = ()
    matrix: MatrixwiseUse | None = None
    after: tuple[ElementwiseUse, ...] = ()
    final: bool = False
    """The result is the chain's, not a later phase's input."""
    narrow: bool = False
    """The result is a polar factor, which the kernels have in fp16 and so can hand on in fp16."""

    @property
    def travels(self) -> bool:
        return bool(self.matrix and self.matrix.travelling)


@dataclass(frozen=True, eq=False)
class Pass:
    """Runs on distinct leaves, in any order."""

    fusions: tuple[Fusion, ...]


@dataclass(frozen=True, eq=False)
class Measure:
    """A normwise stage: norms in, scales out."""

    position: int
    stage: Normwise
    leaves: tuple[Leaf, ...]
    labels: tuple[str, ...]
    raw: bool
    """Its input is still the raw gradient, whose norms are taken once for the whole step."""
    members: Tensor
    """Into a vector over all leaves: a mask `[segments, leaves]`, or indices if each leaf is a segment."""
    record_slots: tuple[int, ...]
    """Every segment's norm, then every segment's coefficient."""


@dataclass(frozen=True, eq=False)
class RowScales:
    """Finds a scale for each of some leaves' lines."""

    position: int
    lines: tuple[Lines, ...]
    entries: Tensor
    """Each line's place among all that the phase computes."""


class RowBatch(NamedTuple):
    """Like matrices, whose rows are one span of a `RowMeasure`'s."""

    span: slice
    rows: int
    cols: int
    replicas: int
    """How many times the sum over ranks counts each element."""
    leaves: Tensor
    """Each matrix's leaf."""


@dataclass(frozen=True, eq=False)
class RowMeasure(RowScales):
    """A rowwise stage. It computes on the rows of whole leaves, batch by batch."""

    stage: Rowwise
    batches: tuple[RowBatch, ...]
    sums: tuple[tuple[RankGroup, slice], ...]
    """The rows that each group holds between its ranks."""
    slots: Mapping[str, tuple[int, ...]]
    """By name, each leaf's. Every rank has all of a slot."""
    sizes: tuple[int, ...]
    """Each leaf's number of rows."""
    order: Tensor
    """Takes rows from the leaves' order to the batches'. `places` takes them back."""
    places: Tensor


@dataclass(frozen=True, eq=False)
class RowTable(RowScales):
    """A lookup stage."""

    stage: Lookup


@dataclass(frozen=True, eq=False)
class Call:
    """An opaque stage."""

    stage: Opaque
    leaves: tuple[Leaf, ...]
    slots: tuple[int, ...]
    tree: optree.PyTreeSpec
    """How its functions see the leaves."""
    state_tree: optree.PyTreeSpec


Phase: TypeAlias = Pass | Measure | RowMeasure | RowTable | Call


@dataclass(frozen=True, eq=False)
class Plan:
    leaves: tuple[Leaf, ...]
    active: tuple[Leaf, ...]
    """The leaves that have a gradient, or may have one on another rank."""
    frozen: tuple[Leaf, ...]
    routes: tuple[tuple[int, ...], ...]
    """For each leaf, the positions of the stages that it passes."""
    slots: tuple[Slot, ...]
    phases: tuple[Phase, ...]
    guarded: bool
    device: torch.device
    """Where the counters and norms live."""
    groups: tuple[RankGroup, ...] = ()
    """A sum over each in turn reaches every rank that takes part. Empty if this rank steps alone."""
    flops: Mapping[RankGroup, np.ndarray] = field(default_factory=dict)
    """Each rank's work on the matrices of leaves that have a layout."""

    @cached_property
    def on_one_device(self) -> bool:
        return all(leaf.device == self.device for leaf in self.leaves)

    @cached_property
    def raw_measures(self) -> list[Measure]:
        return [phase for phase in self.phases if isinstance(phase, Measure) and phase.raw]

    @property
    def measures_raw(self) -> bool:
        return self.guarded or bool(self.raw_measures)

    @property
    def fusions(self) -> list[Fusion]:
        return [fusion for phase in self.phases if isinstance(phase, Pass) for fusion in phase.fusions]
