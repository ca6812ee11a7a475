"""What a step will do, as data. A plan depends on a chain's structure and a tree's metadata, never on values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import optree
import torch
from torch import Tensor

from ..kernels.pointwise.formula import Formula
from .entries import EntryMap, MatrixSums
from .layout import RankGroup
from .matrices import Block, MatrixView
from .stages import SKIP, Elementwise, Matrixwise, Opaque, Reduction, Stage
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
    block: Block | None = None
    """For a matrixwise stage's state, the matrices along its first dimension."""
    leaf: int | None = None
    """The leaf that it belongs to, if any. It stays as it is while that leaf has no gradient."""
    initial: Callable[[], Tensor] | None = field(default=None, compare=False)
    """Makes a value that broadcasts to the first one. Without it, that is zero."""


@dataclass(frozen=True)
class Part:
    """Rows `start:stop` of the leaf's local tensor, over which a rule has one formula. A shard may have none."""

    start: int
    stop: int
    matrix_shape: tuple[int, int] | None
    formula: Formula


@dataclass(frozen=True)
class ElementwiseUse:
    """An elementwise stage on one leaf. The planner also makes two of them for a reduction: its terms and its apply."""

    position: int
    stage: Elementwise
    slots: Mapping[str, int]
    count_slot: int | None
    parts: tuple[Part, ...]
    terms: Mapping[str, int] = field(default_factory=dict)
    """The formula's further outputs, each with its row of the sums."""
    coefficients: tuple[str, ...] = ()
    """The formula's further inputs, from the reduction at `position`."""
    first: int = 0
    """The leaf's first entry of the sums or coefficients."""
    entries: EntryMap | None = None
    """Each element's entry from there. None if they all have the first."""

    @cached_property
    def reads_param(self) -> bool:
        return any("param" in part.formula.inputs for part in self.parts)

    @cached_property
    def is_norm(self) -> bool:
        """Whether its one term is the update's square, summed over the leaf."""
        squared = [self.parts[0].formula.squared_input(f"term.{name}") for name in self.terms]
        return not self.entries and squared == ["update"]

    @cached_property
    def returns_state(self) -> bool:
        """Whether any of the rule's results may be the very state that it was given."""
        return any(value.name.startswith("state.") for value in self.parts[0].formula.outputs.values())

    @cached_property
    def aliased(self) -> set[str]:
        """The state for which the rule may return a tensor that it was given, or also returns as something else."""
        formula = self.parts[0].formula
        outputs = list(formula.outputs.values())
        state = {name: formula.outputs[f"state.{name}"] for name in self.slots}
        return {name for name, x in state.items() if x.name in formula.inputs or outputs.count(x) > 1}


@dataclass(frozen=True)
class MatrixwiseUse:
    """A matrixwise stage on one leaf."""

    position: int
    stage: Matrixwise
    view: MatrixView
    blocks: tuple[Block, ...]
    """Those that lie whole on this rank and on no other, in rows of the local tensor."""
    exchanged: tuple[Block, ...] = ()
    """Those that several ranks hold, in rows of the whole leaf. They are the same on every rank."""
    global_blocks: tuple[Block, ...] = ()
    """How the whole leaf is read."""
    slots: tuple[Mapping[str, int], ...] = ()
    """By `Block.number`, the state: tensors `[matrices, ...]`, which `Block.first` indexes."""


@dataclass(frozen=True)
class Fusion:
    """A fusion group: the stages that one leaf goes through between two trips to memory."""

    leaf: Leaf
    before: tuple[ElementwiseUse, ...] = ()
    matrix: MatrixwiseUse | None = None
    after: tuple[ElementwiseUse, ...] = ()
    final: bool = False
    """The result is the chain's, not a later phase's input."""
    stored: bool = False
    """Its input is an earlier phase's result, not the gradient."""
    read_only: bool = False
    """Only its terms' sums are wanted. It stores neither update nor state, and a later pass computes them again."""

    @property
    def uses(self) -> tuple[ElementwiseUse, ...]:
        return self.before + self.after

    @property
    def narrow(self) -> bool:
        """Its result is a polar factor for a later phase, which the kernels can hand on in fp16 as they have it."""
        return bool(self.matrix and self.matrix.stage.schedule and not self.after and not self.final)

    @property
    def is_exchanged(self) -> bool:
        return bool(self.matrix and self.matrix.exchanged)

    @property
    def is_norm(self) -> bool:
        """Of a read's group: whether all that it does is to sum the squares of the leaf's update."""
        return len(self.before) == 1 and self.before[0].is_norm


@dataclass(frozen=True, eq=False)
class Fused:
    """Fusion groups on distinct leaves, in any order."""

    fusions: tuple[Fusion, ...]

    @cached_property
    def stored_inputs(self) -> list[Leaf]:
        return [fusion.leaf for fusion in self.fusions if fusion.stored]


@dataclass(frozen=True, eq=False)
class Pass(Fused):
    """Takes its leaves' updates on, and writes their state."""


class Batch(NamedTuple):
    """One call of a reduction's rule: these entries of each of a family's leaves."""

    span: slice
    shape: tuple[int, ...]
    size: int | Tensor
    """How many elements each sum has."""


@dataclass(frozen=True, eq=False)
class Family:
    """Leaves, or labels, whose sums are alike and lie one after another in `span`."""

    span: slice
    names: tuple[str, ...]
    batches: tuple[Batch, ...]
    slots: Mapping[str, tuple[int, ...]]
    """By field, a slot for each name. Every rank has all of it."""
    leaves: Tensor | None = None
    """The index of each name's leaf. None if the names are not paths."""
    replicas: int = 1
    """How many times the sum over ranks counts each element."""


@dataclass(frozen=True, eq=False)
class Reduce:
    """A reduction's rule: sums in, coefficients and state out."""

    position: int
    stage: Reduction
    rows: Mapping[str, int]
    """Each term's row of the sums."""
    families: tuple[Family, ...]
    membership: Tensor | None = None
    """Over labels, a mask `[labels, leaves]`. None if one label has all the leaves."""
    groups: tuple[tuple[RankGroup, slice], ...] = ()
    """Within leaves, the entries that each group of ranks holds between them."""
    views: Mapping[int, MatrixSums] = field(default_factory=dict)
    """Within matrices, how each leaf is read."""
    label_leaves: tuple[tuple[int, ...], ...] = ()
    """Over labels, each one's leaves."""
    formulas: tuple[Formula, ...] = ()
    """The rule, if kernels can run it: for each label, or for any sum within matrices."""


@dataclass(frozen=True, eq=False)
class Read(Fused):
    """Sums `[terms, entries]`, and the reductions that take them. Over leaves, there is an entry for every leaf."""

    shape: tuple[int, int]
    reductions: tuple[Reduce, ...]
    rides: bool = False
    """It has no fusions of its own, since passes have left its sums behind."""

    @property
    def over_leaves(self) -> bool:
        return self.reductions[0].stage.over == "leaf"

    @cached_property
    def sums_only_gradients(self) -> bool:
        """Then the zeros that stand in for a missing gradient add nothing."""
        return all(x.is_norm and not x.stored for x in self.fusions)


@dataclass(frozen=True, eq=False)
class Call:
    """An opaque stage."""

    stage: Opaque
    leaves: tuple[Leaf, ...]
    slots: tuple[int, ...]
    tree: optree.PyTreeSpec
    """How its functions see the leaves."""
    state_tree: optree.PyTreeSpec


type Phase = Pass | Read | Call


@dataclass(frozen=True, eq=False)
class Plan:
    stages: tuple[Stage, ...]
    leaves: tuple[Leaf, ...]
    active: tuple[Leaf, ...]
    """The leaves that may have a gradient."""
    frozen: tuple[Leaf, ...]
    routes: tuple[tuple[int, ...], ...]
    """For each leaf, the positions of the stages that it passes."""
    slots: tuple[Slot, ...]
    early: tuple[Read, ...]
    """The reads that come before anything is written, and so may vote to skip the step."""
    phases: tuple[Phase, ...]
    device: torch.device
    """Where the counters and sums live."""
    patterns: Mapping[tuple[str, str], str | None]
    """By stage name and pattern, the error to raise if it matches on no other rank either; None if it matches here."""
    groups: tuple[RankGroup, ...] = ()
    """A sum over each in turn reaches every rank that takes part. Empty if this rank steps alone."""

    @cached_property
    def on_one_device(self) -> bool:
        return all(leaf.device == self.device for leaf in self.leaves)

    @cached_property
    def has_float64(self) -> bool:
        return any(leaf.dtype == torch.float64 for leaf in self.leaves)

    @cached_property
    def reads(self) -> list[Read]:
        return [*self.early, *(phase for phase in self.phases if isinstance(phase, Read))]

    @cached_property
    def may_skip(self) -> bool:
        return any(SKIP in x.stage.coefficients for read in self.early for x in read.reductions)

    @cached_property
    def riding(self) -> dict[int, Read]:
        """By position, the reads whose terms ride on passes."""
        return {read.reductions[0].position: read for read in self.reads if read.rides}

    @cached_property
    def logs(self) -> frozenset[int]:
        """The slots of reductions that only record something for each leaf. No kernel is given their addresses."""
        stages = ((x, x.stage) for read in self.reads if read.over_leaves for x in read.reductions)
        families = (x.families[0] for x, stage in stages if stage.segments is None and not stage.coefficients)
        return frozenset(slot for family in families for slots in family.slots.values() for slot in slots)

    @property
    def fusions(self) -> list[Fusion]:
        phases = (phase for phase in (*self.early, *self.phases) if not isinstance(phase, Call))
        return [fusion for phase in phases for fusion in phase.fusions]
