"""Lays a reduction's sums out, so that each call of its rule and each all-reduce gets a slice of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.pointwise.operations import unsupported
from .entries import EntryMap, MatrixSums
from .layout import RankGroup
from .matrices import Block, MatrixView
from .plan import Batch, Family, Reduce
from .rules import trace_rule
from .stages import SKIP, Reduction, Sums, Tensors
from .tree import Leaf, work_dtype

_MOST_TRACED = 64  # labels, each of which is traced by itself

type AddSlot = Callable[[str, str, tuple[int, ...], torch.dtype, int | None], int]
"""From a field, a path or label, a shape, a dtype and the leaf it belongs to, to a new slot."""


@dataclass
class Entries:
    """A reduction's entries, and where each leaf that may have a gradient lies among them."""

    stage: Reduction
    device: torch.device
    size: int = 0
    places: dict[Leaf, tuple[int, EntryMap | None]] = field(default_factory=dict)
    families: list[Family] = field(default_factory=list)
    membership: Tensor | None = None
    groups: list[tuple[RankGroup, slice]] = field(default_factory=list)
    views: dict[int, MatrixSums] = field(default_factory=dict)
    label_leaves: list[list[int]] = field(default_factory=list)
    examples: dict[str, str] = field(default_factory=dict)

    def over_leaves(
        self, names: Mapping[Leaf, str], active: Sequence[Leaf], everything: Sequence[Leaf], add_slot: AddSlot
    ) -> None:
        """`names` has each leaf's label, or its path without `segments`."""
        by_label = self.stage.segments is not None
        dtype = work_dtype(max((x.dtype for x in everything), key=lambda dtype: dtype.itemsize, default=torch.float32))
        owners = {name: None if by_label else leaf.index for leaf, name in names.items()}
        slots = {(x, name): add_slot(x, name, (), dtype, owners[name]) for x in self.stage.state for name in owners}
        entry = {name: i for i, name in enumerate(owners if by_label else map(names.__getitem__, active))}
        self.places = {leaf: (entry[names[leaf]], None) for leaf in active}
        self.size, self.examples = len(entry), {name: leaf.path for leaf, name in reversed(list(names.items()))}
        own, indices = [entry[names[leaf]] for leaf in active], [leaf.index for leaf in active]
        self.label_leaves = [[] for _ in entry] if by_label else []
        for label, index in zip(own, indices, strict=True) if by_label else ():
            self.label_leaves[label].append(index)
        if by_label and (len(entry), len(active)) != (1, len(everything)):
            membership = torch.zeros(len(entry), len(everything), dtype=torch.bool)
            membership[own, indices] = True
            self.membership = membership.to(self.device)
        sizes = np.bincount(own, [leaf.shape.numel() for leaf in active], len(entry)).astype(np.int64)
        batch = Batch(slice(0, 1), (len(entry),), torch.from_numpy(sizes).to(self.device))
        by_field = {x: tuple(slots[x, name] for name in entry) for x in self.stage.state}
        leaves = None if by_label else self._indices(active)
        self.families = [Family(slice(0, len(entry)), tuple(entry), (batch,), by_field, leaves)]

    def within_matrices(
        self, views: Mapping[Leaf, tuple[MatrixView, Sequence[Block]]], active: Sequence[Leaf], add_slot: AddSlot
    ) -> None:
        sums = {leaf: MatrixSums.of(*view, str(self.stage.over)) for leaf, view in views.items()}
        slots = {
            leaf: {
                x: add_slot(x, leaf.path, (own.first(len(own.blocks)),), leaf.work_dtype, leaf.index)
                for x in self.stage.state
            }
            for leaf, own in sums.items()
        }
        alike: dict[frozenset[int], dict[tuple[object, ...], list[Leaf]]] = {}
        maps: dict[tuple[object, ...], EntryMap] = {}
        for leaf in (leaf for leaf in active if leaf.shape.numel()):
            own = self.views[leaf.index] = sums[leaf]
            kind = (*((x.count, own.form(x)) for x in own.blocks), _replicas(leaf), leaf.work_dtype)
            alike.setdefault(_ranks(leaf), {}).setdefault(kind, []).append(leaf)
        for families in alike.values():
            first = self.size
            for leaves in families.values():
                start = self.size
                for leaf in leaves:
                    if (key := (leaf.shape, leaf.layout, sums[leaf])) not in maps:
                        maps[key] = sums[leaf].entry_map(leaf)
                    self.places[leaf] = (self.size, maps[key])
                    self.size += maps[key].size
                by_field = {x: tuple(slots[leaf][x] for leaf in leaves) for x in self.stage.state}
                names, batches = tuple(leaf.path for leaf in leaves), self._batches(leaves)
                span, indices = slice(start, self.size), self._indices(leaves)
                self.families.append(Family(span, names, batches, by_field, indices, _replicas(leaves[0])))
            if layout := leaves[0].layout:
                self.groups.append((layout.group, slice(first, self.size)))

    def _batches(self, leaves: Sequence[Leaf]) -> tuple[Batch, ...]:
        batches, end = [], 0
        for block in (own := self.views[leaves[0].index]).blocks:
            shape, size = own.form(block)
            span = slice(end, end := end + block.count * math.prod(shape))
            batches.append(Batch(span, (len(leaves) * block.count, *shape), size))
        return tuple(batches)

    def over_row_groups(self, groups: Mapping[Leaf, np.ndarray], active: Sequence[Leaf], has_terms: bool) -> None:
        for leaf, numbers in groups.items():
            if numbers.shape != leaf.shape[:1] or numbers.dtype.kind != "i" or (numbers < 0).any():
                raise ValueError(
                    f"over= of stage {self.stage.name!r} must give each row of leaf {leaf.path!r}, which has shape "
                    f"{tuple(leaf.shape)}, a whole number of at least 0."
                )
        self.size = 1 + max((int(numbers.max(initial=0)) for numbers in groups.values()), default=0)
        sizes = np.zeros(self.size, dtype=np.int64)
        for leaf in active:
            tables = [groups[leaf], *(np.zeros(size, dtype=np.int64) for size in leaf.shape[1:])]
            self.places[leaf] = (0, EntryMap.of(leaf, tables, self.size))
            sizes += np.bincount(groups[leaf], minlength=self.size) * leaf.shape[1:].numel()
        summed = active if has_terms else ()
        for leaf in (x for x in summed if (_ranks(x), _replicas(x)) != (_ranks(summed[0]), _replicas(summed[0]))):
            raise ValueError(
                f"stage {self.stage.name!r} adds up rows of leaves {summed[0].path!r} and {leaf.path!r}, which are "
                "sharded over different ranks. Give each kind a stage of its own."
            )
        span = slice(0, self.size)
        self.groups = [(leaf.layout.group, span) for leaf in summed[:1] if leaf.layout]
        batch = Batch(span, (self.size,), torch.from_numpy(sizes).to(self.device))
        self.families = [Family(span, ("",), (batch,), {}, None, _replicas(summed[0]) if summed else 1)]

    def reduce(self, position: int, rows: Mapping[str, int]) -> Reduce:
        for family in self.families[:1]:
            self._try_rule(family, list(rows))
        labels = tuple(map(tuple, self.label_leaves))
        names = [(name,) for name in self.families[0].names] if labels else [()] * bool(self.views)
        traced = self.stage.traced and len(names) <= _MOST_TRACED
        formulas = tuple(trace_rule(self.stage, list(rows), own) for own in names) if traced else ()
        formulas = () if any(unsupported(formula, wide=True) for formula in formulas) else formulas
        families, groups = tuple(self.families), tuple(self.groups)
        return Reduce(position, self.stage, rows, families, self.membership, groups, self.views, labels, formulas)

    def _try_rule(self, family: Family, terms: Sequence[str]) -> None:
        """Finds a malformed rule before a step writes anything. One that needs the device is checked as it runs."""
        stage, (_, shape, size) = self.stage, family.batches[0]
        if not math.prod(shape):
            return

        def ones(*shape: int) -> Tensor:
            return torch.ones(shape, dtype=torch.float64, device="cpu")

        size = size if isinstance(size, int) else ones(*shape).long()
        sums = Sums({name: ones(*shape) for name in terms}, size, family.names if stage.over == "leaf" else ())
        sums.examples = self.examples
        keywords = {name: ones(*[stage.vectors[name]] if name in stage.vectors else ()) for name in stage.hyper_names}
        shared = [*sums.values(), *keywords.values()]
        try:
            with suppress(RuntimeError):
                stage.call(sums, {name: ones(*shape) for name in stage.state}, keywords, shape)
        except (TypeError, LookupError) as error:
            raise ValueError(
                f"stage {stage.name!r} failed on trial sums: {error}. Its form is rule(sums, state, **keywords)."
            ) from error
        if any(x._version for x in shared):
            raise ValueError(f"the rule of stage {stage.name!r} changes its argument in place. Return new tensors.")

    def _indices(self, leaves: Sequence[Leaf]) -> Tensor:
        return torch.tensor([leaf.index for leaf in leaves], dtype=torch.int64, device=self.device)


def _ranks(leaf: Leaf) -> frozenset[int]:
    return frozenset(leaf.layout.group.ranks if leaf.layout else ())


def _replicas(leaf: Leaf) -> int:
    return leaf.layout.replicas if leaf.layout else 1


def squares(update: Tensor, leaf: Any) -> dict[str, Tensor]:
    """The terms of an L2 norm. Stages with the same terms share one sum of the raw gradients."""
    return {"squares": update * update}


def _nonfinite(sums: Sums, state: Tensors) -> tuple[Tensors, Tensors]:
    return {SKIP: ~(sums["squares"] < torch.inf)}, {}


GUARD = Reduction(
    name="skip_nonfinite",
    terms=squares,
    rule=_nonfinite,
    apply=lambda update, leaf: update,
    over="leaf",
    segments="all",
    coefficients=(SKIP,),
    traced=True,
)
"""What the planner puts in front of all leaves for a `Guard`."""
