"""Walks a chain over a tree's leaves and merges its stages into as few passes as their kinds allow."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import optree
import torch
from torch import Tensor

from ..polar import Schedule
from .compensation import COMPENSATION
from .labels import check_labels_match, label_leaves
from .layout import Layout
from .lines import Lines
from .matrices import Block, MatrixView, check_globs_match, view_for
from .plan import (
    Call,
    ElementwiseUse,
    Fusion,
    MatrixwiseUse,
    Measure,
    Part,
    Pass,
    Phase,
    Plan,
    RowMeasure,
    RowTable,
    Slot,
)
from .row_plan import plan_lookup, plan_rowwise
from .stages import (
    Elementwise,
    Freeze,
    Guard,
    LeafView,
    Lookup,
    Matrixwise,
    Node,
    Normwise,
    Opaque,
    Partition,
    Replicas,
    Rowwise,
    Stage,
    flat_stages,
)
from .state import counter_slots
from .trace import Trace, in_plain_torch, trace
from .tree import Leaf, flatten, leaf_paths, work_dtype


def make_plan(
    nodes: tuple[Node, ...], leaves: Sequence[Leaf], tree: optree.PyTreeSpec, absent: Collection[int] = ()
) -> Plan:
    """Plan `nodes` over `leaves`, of which the `absent` ones have state but no gradient."""
    leaves = with_replicas(nodes, leaves)
    return in_plain_torch(lambda: _Planner(leaves, tree, absent).plan(nodes))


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
    def __init__(self, leaves: Sequence[Leaf], tree: optree.PyTreeSpec, absent: Collection[int]) -> None:
        self.leaves, self.tree, self.absent = list(leaves), tree, absent
        self.gaps = (
            sorted(set(leaf_paths(tree)) - {leaf.path for leaf in leaves}) if tree.num_leaves > len(leaves) else []
        )
        shared = [leaf for leaf in leaves if leaf.layout]
        self.device = (shared or leaves)[0].device if leaves else torch.device("cpu")
        self.slots = counter_slots(self.device)
        self.slot_owners = {slot.key[:1]: -1 for slot in self.slots}
        self.phases: list[Phase] = []
        self.pending = [Fusion(leaf) for leaf in leaves]
        self.routes: list[list[int]] = [[] for _ in leaves]
        self.matrix_uses: dict[int, MatrixwiseUse] = {}
        self.transformed: set[int] = set()
        self.stepping: set[int] = set()
        self.frozen: set[int] = set()
        self.ended: dict[int, str] = {}
        self.traces: dict[tuple[object, ...], Trace] = {}

    def plan(self, nodes: tuple[Node, ...]) -> Plan:
        positions = count()
        self.walk(nodes, self.leaves, positions)
        moving = [leaf for leaf in self.leaves if leaf.index not in self.frozen]
        narrow = [leaf for leaf in moving if leaf.index in self.stepping and leaf.dtype.itemsize == 2]
        self.add_elementwise(next(positions), COMPENSATION, narrow)
        self.flush(moving, final=True)
        return Plan(
            leaves=tuple(self.leaves),
            active=self.present(self.leaves),
            frozen=self.present([self.leaves[i] for i in sorted(self.frozen)]),
            routes=tuple(map(tuple, self.routes)),
            slots=tuple(self.slots),
            phases=tuple(self.phases),
            guarded=any(isinstance(stage, Guard) for stage in flat_stages(nodes)),
            device=self.device,
        )

    def walk(self, nodes: tuple[Node, ...], leaves: list[Leaf], positions: Iterator[int]) -> None:
        for node in nodes:
            leaves = [leaf for leaf in leaves if leaf.index not in self.frozen]
            if isinstance(node, Partition):
                self.branch(node, leaves, positions)
                continue
            position = next(positions)
            for leaf in leaves:
                self.routes[leaf.index].append(position)
            if isinstance(node, Elementwise):
                self.add_elementwise(position, node, leaves)
            elif isinstance(node, Matrixwise):
                self.add_matrixwise(position, node, leaves)
            elif isinstance(node, Normwise) and leaves:
                self.add_normwise(position, node, leaves)
            elif isinstance(node, Rowwise):
                self.add_rowwise(position, node, leaves)
            elif isinstance(node, Lookup):
                self.add_lookup(position, node, leaves)
            elif isinstance(node, Opaque) and leaves:
                self.add_opaque(position, node, leaves)
            elif isinstance(node, Freeze):
                self.frozen.update(leaf.index for leaf in leaves)

    def branch(self, node: Partition, leaves: list[Leaf], positions: Iterator[int]) -> None:
        check_labels_match(node.labels, self.tree)
        members: dict[str, list[Leaf]] = {label: [] for label, _ in node.branches}
        for leaf, label in zip(leaves, label_leaves(node.labels, leaves), strict=True):
            if label not in members:
                raise ValueError(
                    f"leaf {leaf.path!r} has the label {label!r}, but there are transforms only for {list(members)}. "
                    "Add one for it (fx.freeze() leaves it alone), or change the label."
                )
            members[label].append(leaf)
        for label, nodes in node.branches:
            self.walk(nodes, members[label], positions)

    def add_elementwise(
        self, position: int, stage: Elementwise, leaves: list[Leaf], lines: Lines | None = None
    ) -> None:
        check_globs_match(stage.matrices or (), leaves, self.gaps)
        for leaf in leaves:
            parts = self.parts(position, stage, leaf)
            slots = {
                name: self.add_slot(position, stage, name, leaf.path, dtype or leaf.work_dtype, leaf.device, leaf)
                for name, dtype in stage.state.items()
            }
            counts = any("count" in part.formula.inputs for part in parts)
            counter = self.add_slot(position, stage, "count", leaf.path, torch.int64, leaf.device) if counts else None
            use = ElementwiseUse(position, stage, slots, counter, parts, lines)
            fusion = self.pending[leaf.index]
            self.pending[leaf.index] = (
                replace(fusion, after=(*fusion.after, use))
                if fusion.matrix
                else replace(fusion, before=(*fusion.before, use))
            )
            self.transformed.add(leaf.index)
            if stage.applies_lr:
                if name := self.ended.get(leaf.index):
                    raise ValueError(
                        f"{name} acts on the finished step of leaf {leaf.path!r}, but {stage.name} applies a learning "
                        f"rate after it. Put {name} last in the chain."
                    )
                self.stepping.add(leaf.index)

    def parts(self, position: int, stage: Elementwise, leaf: Leaf) -> tuple[Part, ...]:
        spans: list[tuple[int, int, tuple[int, int] | None]] = []
        if stage.matrices is not None:
            blocks = self.reading(leaf, stage.matrices)[1]
            spans = [(block.start, block.stop, (block.rows, block.cols)) for block in blocks] or [(0, 0, (1, 1))]
        spans = spans or [(0, leaf.shape[0] if leaf.shape else 1, None)]
        return tuple(
            Part(*leaf.local_rows(start, stop), shape, self.trace(position, stage, leaf, shape).formula)
            for start, stop, shape in spans
        )

    def reading(self, leaf: Leaf, globs: Mapping[str, MatrixView]) -> tuple[MatrixView, Sequence[Block]]:
        """Without globs, as the leaf's last matrixwise stage read it."""
        earlier = None if globs else self.matrix_uses.get(leaf.index)
        return (earlier.view, earlier.global_blocks) if earlier else view_for(leaf, globs)

    def trace(self, position: int, stage: Elementwise, leaf: Leaf, matrix_shape: tuple[int, int] | None) -> Trace:
        any_shape = (position, leaf.dtype)
        this_shape = (*any_shape, leaf.shape, matrix_shape)
        found = self.traces.get(any_shape) or self.traces.get(this_shape) or _trace(stage, leaf, matrix_shape)
        self.traces[this_shape if found.reads_shape else any_shape] = found
        return found

    def add_matrixwise(self, position: int, stage: Matrixwise, leaves: list[Leaf]) -> None:
        check_globs_match(stage.matrices, leaves, self.gaps)
        self.flush([leaf for leaf in leaves if self.pending[leaf.index].matrix])
        for leaf in leaves:
            view, blocks = view_for(leaf, stage.matrices)
            use = MatrixwiseUse(position, stage, view, tuple(blocks), (), tuple(blocks))
            self.matrix_uses[leaf.index] = use
            if blocks and leaf is leaves[0] and stage.identity is stage.fn:
                _try_matrixwise(stage, leaf, blocks[0])
            if blocks:
                self.pending[leaf.index] = replace(self.pending[leaf.index], matrix=use)
            self.transformed.add(leaf.index)

    def add_normwise(self, position: int, stage: Normwise, leaves: list[Leaf]) -> None:
        raw = self.transformed.isdisjoint(leaf.index for leaf in leaves)
        self.flush(leaves)
        present = self.present(leaves)
        if stage.segments is None:
            leaves, names = list(present), [leaf.path for leaf in present]
        else:
            check_labels_match(stage.segments, self.tree)
            names = label_leaves(stage.segments, leaves)
        segment = {label: i for i, label in enumerate(dict.fromkeys(names))}
        for leaf, label in zip(leaves, names, strict=True):
            if stage.per_segment and label not in stage.hyper_names:
                raise ValueError(
                    f"leaf {leaf.path!r} is in the segment {label!r}, but {stage.per_segment} has entries only for "
                    f"{list(stage.hyper_names)}. Add one for it."
                )
            self.pending[leaf.index] = Fusion(leaf, scale=(position, segment[label]))
            self.transformed.add(leaf.index)
        members = torch.tensor([leaf.index for leaf in leaves], dtype=torch.int64)
        if stage.segments is not None:
            indices, members = members, torch.zeros(len(segment), len(self.leaves), dtype=torch.bool)
            members[[segment[label] for label in names], indices] = True
        dtype = work_dtype(max((leaf.dtype for leaf in self.leaves), key=lambda dtype: dtype.itemsize))
        records = tuple(
            self.add_slot(position, stage, field, label, dtype, self.device)
            for field in (("norm", "coefficient") if stage.records else ())
            for label in segment
        )
        if segment:
            _try_normwise(stage, len(segment))
            self.phases.append(Measure(position, stage, present, tuple(segment), raw, members.to(self.device), records))

    def add_rowwise(self, position: int, stage: Rowwise, leaves: list[Leaf]) -> None:
        check_globs_match(stage.matrices, leaves, self.gaps)
        readings = {leaf: self.reading(leaf, stage.matrices) for leaf in leaves}
        slots: dict[tuple[str, int], int] = {}
        for leaf, (_, blocks) in readings.items():
            for name in stage.state:
                slots[name, leaf.index] = self.add_slot(position, stage, name, leaf.path, leaf.work_dtype, self.device)
                self.slots[-1] = replace(self.slots[-1], shape=torch.Size([sum(x.count * x.rows for x in blocks)]))
            fusion = self.pending[leaf.index]
            if blocks and fusion.matrix and isinstance(fusion.matrix.stage.identity, Schedule) and not fusion.after:
                self.pending[leaf.index] = replace(fusion, narrow=True)
        if readings := {leaf: readings[leaf] for leaf in self.present(leaves) if leaf.shape.numel()}:
            self.flush(list(readings))
            by_name = {name: tuple(slots[name, leaf.index] for leaf in readings) for name in stage.state}
            self.add_row_scales(plan_rowwise(position, stage, readings, by_name, self.device), _scale_rows)

    def add_lookup(self, position: int, stage: Lookup, leaves: list[Leaf]) -> None:
        moving = {leaf.path: leaf for leaf in self.leaves if leaf.index not in self.frozen}
        shapes = dict.fromkeys([*self.gaps, *(leaf.path for leaf in self.leaves)])
        named = {moving[path]: x for path, x in stage.entries(shapes | {p: x.shape for p, x in moving.items()}).items()}
        for path in sorted(leaf.path for leaf in named.keys() - leaves):
            raise ValueError(
                f"{stage.name} must scale leaf {path!r}, which takes another branch. Put it last in the whole chain."
            )
        for leaf in set(leaves) - named.keys():
            self.routes[leaf.index].remove(position)
        if named:
            self.add_row_scales(plan_lookup(position, stage, named, self.device), stage.apply)
        self.ended |= {leaf.index: stage.name for leaf in named}

    def add_row_scales(self, phase: RowMeasure | RowTable, rule: Callable[..., Any]) -> None:
        self.phases.append(phase)
        stage = Elementwise(name=phase.stage.name, rule=rule, by_row=True)
        for lines in phase.lines:
            self.add_elementwise(phase.position, stage, [lines.leaf], lines)

    def add_opaque(self, position: int, stage: Opaque, leaves: list[Leaf]) -> None:
        self.flush(leaves)
        self.transformed.update(leaf.index for leaf in leaves)
        tree = self.tree
        if len(leaves) != tree.num_leaves:
            leaves = sorted(leaves, key=lambda leaf: leaf.path)
            tree = flatten({leaf.path: 0 for leaf in leaves})[1]
        wide = (leaf.placeholder().to(leaf.work_dtype) for leaf in leaves)
        values, state_tree = optree.tree_flatten(stage.init(tree.unflatten(wide)))
        first = len(self.slots)
        for path, value in zip(leaf_paths(state_tree), map(torch.as_tensor, values), strict=True):
            owners = (leaf for leaf in leaves if value.shape == leaf.shape and f".{path}".endswith(f".{leaf.path}"))
            like = max(owners, key=lambda leaf: len(leaf.path), default=None)
            self.add_slot(position, stage, "state", path, value.dtype, like.device if like else self.device, like)
            self.slots[-1] = replace(self.slots[-1], shape=value.shape)
        self.phases.append(Call(stage, tuple(leaves), tuple(range(first, len(self.slots))), tree, state_tree))

    def add_slot(
        self,
        position: int,
        stage: Stage,
        field: str,
        path: str,
        dtype: torch.dtype,
        device: torch.device,
        like: Leaf | None = None,
    ) -> int:
        if (stage.name,) in self.slot_owners or self.slot_owners.setdefault((stage.name, path), position) != position:
            raise ValueError(
                f"two things would keep state for {path!r} under the name {stage.name!r}. Give a stage another name=."
            )
        shape = like.shape if like else torch.Size()
        self.slots.append(Slot((stage.name, field, path), shape, dtype, device, like.index if like else None))
        return len(self.slots) - 1

    def present(self, leaves: Sequence[Leaf]) -> tuple[Leaf, ...]:
        return tuple(leaf for leaf in leaves if leaf.index not in self.absent)

    def flush(self, leaves: Sequence[Leaf], final: bool = False) -> None:
        """End these leaves' runs, so that their updates exist in memory."""
        fusions = [self.pending[leaf.index] for leaf in self.present(leaves)]
        fusions = [replace(fusion, final=final) for fusion in fusions if final or fusion != Fusion(fusion.leaf)]
        if fusions:
            self.phases.append(Pass(tuple(fusions)))
        for leaf in leaves:
            self.pending[leaf.index] = Fusion(leaf)


def _trace(stage: Elementwise, leaf: Leaf, matrix_shape: tuple[int, int] | None) -> Trace:
    where = f"elementwise stage {stage.name!r}, on leaf {leaf.path!r},"
    keywords = list(stage.keywords(dict.fromkeys(stage.hyper_names, 0.5)))

    def rule(inputs: Mapping[str, Tensor], view: LeafView) -> dict[str, Tensor]:
        state, hyper = {x: inputs[f"state.{x}"] for x in stage.state}, {x: inputs[f"hyper.{x}"] for x in keywords}
        result = stage.rule(inputs["update"], state, view, **hyper, **stage.options)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and isinstance(result[1], Mapping) and set(result[1]) == set(stage.state)):
            raise ValueError(
                f"{where} must return (update, state), where state is a dict with the keys {list(stage.state)}."
            )
        return {"update": result[0]} | {f"state.{slot}": result[1][slot] for slot in stage.state}

    inputs = {f"state.{x}": True for x in stage.state} | {f"hyper.{x}": False for x in keywords}
    inputs |= {"row_scale": True} if stage.by_row else {}
    return trace(rule, inputs, leaf, matrix_shape, where, "rule(update, state, leaf, **keywords)")


def _scale_rows(update: Tensor, state: Mapping[str, Tensor], leaf: LeafView) -> tuple[Tensor, Mapping[str, Tensor]]:
    assert leaf.row_scale is not None
    return update * leaf.row_scale, state


# These two find a result of the wrong shape before a step writes anything. A function that needs values may raise
# on these stand-ins, and is then checked only as it runs.


def _try_matrixwise(stage: Matrixwise, leaf: Leaf, block: Block) -> None:
    batch = output = torch.empty(block.count, block.rows, block.cols, dtype=leaf.work_dtype, device="meta")
    with suppress(Exception):
        output = stage.fn(batch)
    stage.checked(output, batch, leaf.path)


def _try_normwise(stage: Normwise, segments: int) -> None:
    norms = scales = torch.ones(segments, dtype=torch.float64, device="cpu")
    if not stage.per_segment:
        with suppress(Exception):
            scales = stage.rule(norms, **dict.fromkeys(stage.hyper_names, norms[0]))
    stage.checked(scales, norms)
