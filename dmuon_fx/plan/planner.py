"""Takes a tree's leaves through a chain's stages, and merges those into as few passes as their kinds allow."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import optree
import torch

from ..kernels.pointwise.operations import unsupported
from ..modes import in_plain_torch
from .compensation import COMPENSATION
from .labels import label_leaves, route_leaves, unmatched_labels
from .layout import Layout
from .matrices import Block, MatrixView, Views, unmatched_globs, view_for
from .plan import Call, ElementwiseUse, Fusion, MatrixwiseUse, Part, Pass, Phase, Plan, Read, Reduce
from .reductions import GUARD, Entries
from .rules import Apply, Formulas, Terms
from .stages import (
    SKIP,
    WITHIN_MATRIX,
    Elementwise,
    Freeze,
    Guard,
    Labels,
    Marker,
    Matrixwise,
    Node,
    Opaque,
    Reduction,
    Replicas,
    Stage,
    flat_stages,
    map_labels,
)
from .state import Slots
from .tree import Leaf, flatten, leaf_paths

# Stands in where a reduction has no leaf on this rank, and its terms' names are needed all the same.
_ANY_LEAF = Leaf(0, "", torch.Size((2, 2)), torch.float32, torch.device("cpu"))


def make_plan(
    nodes: tuple[Node, ...], leaves: Sequence[Leaf], tree: optree.PyTreeSpec, absent: Collection[int] = ()
) -> Plan:
    """Plan `nodes` over `leaves`, of which the `absent` ones have state but never a gradient."""
    leaves = with_replicas(nodes, leaves)
    return in_plain_torch(lambda: _Planner(nodes, leaves, tree, absent).plan())


def with_replicas(nodes: tuple[Node, ...], leaves: Sequence[Leaf]) -> Sequence[Leaf]:
    """The leaves, with a layout for the plain ones if the chain says who holds copies of them."""
    groups = {stage.group for stage in flat_stages(nodes) if isinstance(stage, Replicas)}
    if len(groups) > 1:
        raise ValueError("the chain calls replicated_over() with several process groups. Keep one.")
    if not groups or len(group := groups.pop()) == 1:
        return leaves
    layouts = {leaf.shape: Layout.replicated(tuple(leaf.shape), group) for leaf in leaves}
    return [leaf if leaf.layout or leaf.distributed else replace(leaf, layout=layouts[leaf.shape]) for leaf in leaves]


class _Planner:
    def __init__(
        self, nodes: tuple[Node, ...], leaves: Sequence[Leaf], tree: optree.PyTreeSpec, absent: Collection[int]
    ) -> None:
        self.stages, self.leaves, self.tree, self.absent = flat_stages(nodes), list(leaves), tree, absent
        self.paths = leaf_paths(tree)
        self.gaps = sorted(set(self.paths) - {leaf.path for leaf in leaves})
        self.patterns: dict[tuple[str, str], str | None] = {}
        self.partial_tree = any(isinstance(stage, Marker) and stage.partial_tree for stage in self.stages)
        map_labels(nodes, self.match_labels)
        self.check_patterns()
        routes, self.routings = route_leaves(nodes, leaves)
        self.routes = [list(route.positions) for route in routes]
        shared = [leaf for leaf in leaves if leaf.layout]
        self.device = (shared or leaves)[0].device if leaves else torch.device("cpu")
        self.slots, self.formulas = Slots(self.device), Formulas()

        self.pending = [Fusion(leaf) for leaf in leaves]
        self.raw = _RawRead(self.leaves)
        self.early: list[Read] = []
        self.phases: list[Phase] = []
        self.riding: list[Read] = []
        """Logs, whose sums are taken by the passes that make their input."""
        self.matrix_uses: dict[int, MatrixwiseUse] = {}
        self.late: set[int] = set()
        """The leaves whose updates depend on something that has been written."""
        self.stepping: set[int] = set()
        """The leaves to which a learning rate has been applied."""
        self.frozen: set[int] = set()
        self.ended: dict[int, str] = {}
        """By leaf, the stage that took its update for a finished step."""

    def plan(self) -> Plan:
        by_stage: list[list[Leaf]] = [[] for _ in self.stages]
        for leaf, route in zip(self.leaves, self.routes, strict=True):
            for position in route:
                by_stage[position].append(leaf)
        if guards := [position for position, stage in enumerate(self.stages) if isinstance(stage, Guard)]:
            self.add_reduction(guards[0], GUARD, self.leaves)
        for position, (stage, leaves) in enumerate(zip(self.stages, by_stage, strict=True)):
            self.add(position, stage, leaves)
        self.check_patterns()
        moving = [leaf for leaf in self.leaves if leaf.index not in self.frozen]
        narrow = [leaf for leaf in moving if leaf.index in self.stepping and leaf.dtype.itemsize == 2]
        self.add(len(self.stages), COMPENSATION, narrow)
        self.flush(moving, final=True)
        return Plan(
            stages=tuple(self.stages),
            leaves=tuple(self.leaves),
            active=self.active(self.leaves),
            frozen=self.active([self.leaves[i] for i in sorted(self.frozen)]),
            routes=tuple(map(tuple, self.routes)),
            slots=tuple(self.slots.all),
            early=(*self.raw.reads(), *self.early),
            phases=(*self.phases, *self.riding),
            device=self.device,
            patterns=self.patterns,
        )

    def add(self, position: int, stage: Stage, leaves: list[Leaf]) -> None:
        if views := getattr(stage, "matrices", None):
            self.note_patterns(stage.name, unmatched_globs(views, leaves, self.gaps))
        if stage.applies_lr:
            self.add_learning_rate(stage, leaves)
        if isinstance(stage, Elementwise):
            for leaf in leaves:
                self.append(leaf, self.use(position, stage, leaf))
        elif isinstance(stage, Reduction):
            self.add_reduction(position, stage, leaves)
        elif isinstance(stage, Matrixwise):
            self.add_matrixwise(position, stage, leaves)
        elif isinstance(stage, Opaque) and leaves:
            self.add_opaque(position, stage, leaves)
        elif isinstance(stage, Freeze):
            self.frozen.update(leaf.index for leaf in leaves)

    def add_learning_rate(self, stage: Stage, leaves: list[Leaf]) -> None:
        for leaf in leaves:
            if name := self.ended.get(leaf.index):
                raise ValueError(
                    f"{name} acts on the finished step of leaf {leaf.path!r}, but {stage.name} applies a learning "
                    f"rate after it. Put {name} last in the chain."
                )
            self.stepping.add(leaf.index)

    def use(self, position: int, stage: Elementwise, leaf: Leaf) -> ElementwiseUse:
        spans: list[tuple[int, int, tuple[int, int] | None]] = [(0, leaf.shape[0] if leaf.shape else 1, None)]
        if stage.matrices is not None:
            blocks = self.view(leaf, stage.matrices)[1]
            spans = [(block.start, block.stop, (block.rows, block.cols)) for block in blocks] or [(0, 0, (1, 1))]
        parts = tuple(
            Part(*leaf.local_rows(start, stop), shape, self.formulas.get(position, stage, leaf, shape))
            for start, stop, shape in spans
        )
        slots = {name: self.slots.like(position, stage, name, leaf, dtype) for name, dtype in stage.state.items()}
        counts = any("count" in part.formula.inputs for part in parts)
        if counts and isinstance(stage, Terms):
            raise ValueError(f"the terms of stage {stage.name!r} read leaf.count. Count steps in the rule's state.")
        return ElementwiseUse(
            position, stage, slots, self.slots.counter(position, stage, leaf) if counts else None, parts
        )

    def append(self, leaf: Leaf, use: ElementwiseUse) -> None:
        fusion = self.pending[leaf.index]
        self.pending[leaf.index] = (
            replace(fusion, after=(*fusion.after, use))
            if fusion.matrix
            else replace(fusion, before=(*fusion.before, use))
        )

    def view(self, leaf: Leaf, views: Views, inherits: bool = True) -> tuple[MatrixView, Sequence[Block]]:
        """Without `views`, a stage that `inherits` reads the leaf as its last matrixwise stage did."""
        if inherits and not views and (earlier := self.matrix_uses.get(leaf.index)):
            return earlier.view, earlier.global_blocks
        offers = (routing.view(leaf.path, leaf.placeholder()) for routing in reversed(self.routings[leaf.index]))
        if routed := next(filter(None, offers), None):
            self.slots.mark_routed_views()
        return view_for(leaf, views, routed)

    def add_matrixwise(self, position: int, stage: Matrixwise, leaves: list[Leaf]) -> None:
        self.end_matrices(leaves)
        for leaf in leaves:
            view, blocks = self.view(leaf, stage.matrices, inherits=False)
            slots = self.slots.of_matrices(position, stage, leaf, blocks)
            use = self.matrix_uses[leaf.index] = MatrixwiseUse(
                position, stage, view, tuple(blocks), (), tuple(blocks), slots
            )
            if blocks and leaf is leaves[0] and not stage.schedule:
                self.try_matrixwise(use, leaf)
            if blocks:
                self.pending[leaf.index] = replace(self.pending[leaf.index], matrix=use)
                self.late.add(leaf.index)

    def try_matrixwise(self, use: MatrixwiseUse, leaf: Leaf) -> None:
        """Finds a malformed result before a step writes. A function that needs values is checked as it runs."""
        block, meta = use.blocks[0], partial(torch.empty, dtype=leaf.work_dtype, device="meta")
        slots = {name: self.slots.all[slot] for name, slot in use.slots[0].items()}
        state = {name: meta(slot.shape, dtype=slot.dtype) for name, slot in slots.items()}
        keywords = {name: meta(()) for name in use.stage.hyper_names}
        with suppress(RuntimeError, TypeError):
            use.stage.call(meta((block.count, block.rows, block.cols)), state, keywords, leaf.path)

    def add_reduction(self, position: int, stage: Reduction, leaves: list[Leaf]) -> None:
        terms, entries = Terms.of(stage), Entries(stage, self.device)
        formula = self.formulas.get(position, terms, next(iter(leaves), _ANY_LEAF), None)
        names = [name.removeprefix("term.") for name in formula.outputs if name.startswith("term.")]
        add_slot = partial(self.slots.add, position, stage)
        if stage.over == "leaf":
            labels = [x.path for x in leaves] if stage.segments is None else label_leaves(stage.segments, leaves)
            entries.over_leaves(dict(zip(leaves, labels, strict=True)), self.active(leaves), self.leaves, add_slot)
        elif stage.over in WITHIN_MATRIX:
            entries.within_matrices({x: self.view(x, stage.matrices) for x in leaves}, self.active(leaves), add_slot)
        else:
            groups = self.row_groups(position, stage, leaves)
            leaves = list(groups)
            entries.over_row_groups(groups, self.active(leaves), bool(names))
        if entries.places or stage.over == "leaf":  # other pipeline stages may have leaves for it
            self.add_read(position, terms, names, entries)
        if stage.applied:
            apply = Apply.of(stage)
            for leaf, (first, places) in entries.places.items():
                use = self.use(position, apply, leaf)
                self.append(leaf, replace(use, coefficients=stage.applied, first=first, entries=places))
        if stage.final:
            self.ended |= {leaf.index: stage.name for leaf in leaves}

    def add_read(self, position: int, terms: Terms, names: Sequence[str], entries: Entries) -> None:
        """Finds the cheapest place for a reduction's sums."""
        stage, over_leaves = entries.stage, entries.stage.over == "leaf"
        rows, leaves = {name: row for row, name in enumerate(names)}, list(entries.places) if names else []
        uses = {}
        for leaf in leaves:
            first, places = entries.places[leaf]
            use = self.use(position, terms, leaf)
            uses[leaf] = replace(use, terms=rows, first=leaf.index if over_leaves else first, entries=places)
        shape = (len(names), len(self.leaves) if over_leaves else entries.size)
        untouched = all(x.index not in self.late and not self.prefix(x) for x in leaves)
        if over_leaves and untouched:
            self.raw.add(uses, entries.reduce(position, rows))
            return
        if over_leaves and not stage.coefficients:
            for leaf, use in uses.items():
                self.append(leaf, use)
            self.riding.append(Read((), shape, (entries.reduce(position, rows),), rides=True))
            return
        self.end_matrices(leaves)
        if SKIP not in stage.coefficients:  # what the kernels cannot run is slow to run twice, and may be random
            self.flush([x for x in leaves if any(unsupported(p.formula) for use in self.prefix(x) for p in use.parts)])
        fusions = tuple(
            replace(self.pending[leaf.index], before=(*self.prefix(leaf), use), read_only=True)
            for leaf, use in uses.items()
        )
        read = Read(fusions, shape, (entries.reduce(position, rows),))
        late = [leaf for leaf in leaves if leaf.index in self.late]
        if late and SKIP in stage.coefficients:
            raise ValueError(
                f"stage {stage.name!r} may skip the step, but an earlier stage has by then written the state of leaf "
                f"{late[0].path!r}. Put it before every matrixwise and from_functions stage."
            )
        (self.phases if late else self.early).append(read)
        if late:
            self.late.update(leaf.index for leaf in entries.places)

    def prefix(self, leaf: Leaf) -> tuple[ElementwiseUse, ...]:
        """The rules between memory and the leaf's present update."""
        return tuple(use for use in self.pending[leaf.index].before if not use.terms)

    def row_groups(self, position: int, stage: Reduction, leaves: list[Leaf]) -> dict[Leaf, np.ndarray]:
        assert callable(stage.over)
        moving = {leaf.path: leaf for leaf in self.leaves if leaf.index not in self.frozen}
        shapes = dict.fromkeys(self.paths) | {path: leaf.shape for path, leaf in moving.items()}
        groups = {moving[path]: np.asarray(x) for path, x in stage.over(shapes).items() if shapes[path] is not None}
        if strays := sorted(leaf.path for leaf in groups.keys() - leaves):
            raise ValueError(
                f"{stage.name} must scale leaf {strays[0]!r}, which takes another branch. "
                "Put it last in the whole chain."
            )
        for leaf in set(leaves) - groups.keys():
            self.routes[leaf.index].remove(position)
        return groups

    def add_opaque(self, position: int, stage: Opaque, leaves: list[Leaf]) -> None:
        self.flush(leaves)
        for leaf in leaves:
            self.late.add(leaf.index)
            self.pending[leaf.index] = Fusion(leaf, stored=True)
        tree = self.tree
        if len(leaves) != tree.num_leaves:
            leaves = sorted(leaves, key=lambda leaf: leaf.path)
            tree = flatten({leaf.path: 0 for leaf in leaves})[1]
        slots, state_tree = self.slots.of_opaque(position, stage, leaves, tree)
        self.phases.append(Call(stage, tuple(leaves), slots, tree, state_tree))

    def active(self, leaves: Sequence[Leaf]) -> tuple[Leaf, ...]:
        return tuple(leaf for leaf in leaves if leaf.index not in self.absent)

    def end_matrices(self, leaves: Sequence[Leaf]) -> None:
        """Stores the results of pending matrixwise stages. The rules after them move on to the next pass."""
        cut = [fusion for leaf in leaves if (fusion := self.pending[leaf.index]).matrix]
        for fusion in cut:
            self.pending[fusion.leaf.index] = replace(fusion, after=())
        self.flush([fusion.leaf for fusion in cut])
        for fusion in cut:
            self.pending[fusion.leaf.index] = Fusion(fusion.leaf, fusion.after, stored=True)

    def flush(self, leaves: Sequence[Leaf], final: bool = False) -> None:
        """Ends these leaves' fusion groups, so that their updates exist in memory."""
        fusions = [self.pending[leaf.index] for leaf in self.active(leaves)]
        if fusions := [replace(x, final=final) for x in fusions if final or x.matrix or x.before]:
            self.phases.append(Pass(tuple(fusions)))
            self.late.update(fusion.leaf.index for fusion in fusions)
        for fusion in fusions:
            self.pending[fusion.leaf.index] = Fusion(fusion.leaf, stored=True)

    def match_labels(self, labels: Labels) -> Labels:
        self.note_patterns("labels", unmatched_labels(labels, self.paths))
        return labels

    def note_patterns(self, name: str, errors: Mapping[str, str | None]) -> None:
        """Stages of one name count together, since an Optimizer gives each param group a copy."""
        for pattern, error in errors.items():
            self.patterns[name, pattern] = self.patterns.get((name, pattern), error) and error

    def check_patterns(self) -> None:
        if not self.partial_tree and (errors := list(filter(None, self.patterns.values()))):
            raise ValueError(errors[0])


class _RawRead:
    """The one read of the raw gradients, for every reduction over leaves that sees them."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._leaves = leaves
        self._uses: dict[int, dict[int, ElementwiseUse]] = {}
        """By leaf, and by the first row of their terms."""
        self._first_rows: list[tuple[object, int]] = []
        self._rows = 0
        self._reductions: list[Reduce] = []

    def add(self, uses: Mapping[Leaf, ElementwiseUse], reduce: Reduce) -> None:
        first = next((row for terms, row in self._first_rows if terms == reduce.stage.terms), self._rows)
        if first == self._rows:
            self._first_rows.append((reduce.stage.terms, first))
            self._rows += len(reduce.rows)
        rows = {name: first + row for name, row in reduce.rows.items()}
        for leaf, use in uses.items():
            self._uses.setdefault(leaf.index, {}).setdefault(first, replace(use, terms=rows))
        self._reductions.append(replace(reduce, rows=rows))

    def reads(self) -> list[Read]:
        fusions = (
            Fusion(self._leaves[i], tuple(uses.values()), read_only=True) for i, uses in sorted(self._uses.items())
        )
        return (
            [Read(tuple(fusions), (self._rows, len(self._leaves)), tuple(self._reductions))] if self._reductions else []
        )
