"""Which entry of a reduction's sums and coefficients each element of a leaf belongs to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..modes import constant, in_plain_torch
from .matrices import Block, MatrixView
from .tree import Leaf


@dataclass(frozen=True, eq=False)
class Lines:
    """Dense memory as `[outer, depth, inner]`, where the elements along `depth` form a line and share an entry.

    Rows have an `inner` of 1. Several lines may share an entry too.
    """

    outer: int
    depth: int
    inner: int
    entries: np.ndarray
    _indices: dict[torch.device, Tensor] = field(default_factory=dict)

    @cached_property
    def span(self) -> slice | None:
        """The entries as a slice, if they are consecutive."""
        first = int(self.entries[0]) if len(self.entries) else 0
        return slice(first, first + len(self.entries)) if (np.diff(self.entries) == 1).all() else None

    def index(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            self._indices[device] = in_plain_torch(lambda: torch.from_numpy(self.entries).to(device))
        return constant(self._indices[device])


@dataclass(frozen=True, eq=False)
class EntryMap:
    """The entry of the local element `[i, j, ...]` is `tables[0][i] + tables[1][j] + ...`. Like leaves share one."""

    tables: tuple[np.ndarray, ...]
    size: int
    """How many entries the whole leaf has."""
    _lines: dict[tuple[int, ...], Lines] = field(default_factory=dict)

    @classmethod
    def of(cls, leaf: Leaf, tables: Sequence[np.ndarray], size: int) -> "EntryMap":
        """From tables over the whole leaf."""
        corner = leaf.layout.boxes[0][leaf.layout.group.me].tolist() if leaf.layout else [0] * len(leaf.shape)
        return cls(tuple(x[at : at + n] for x, at, n in zip(tables, corner, leaf.local_shape, strict=True)), size)

    def lines(self, order: tuple[int, ...]) -> Lines:
        """For a tensor whose dimensions lie in memory in this order, outermost first."""
        if order not in self._lines:
            self._lines[order] = _lines([self.tables[dim] for dim in order])
        return self._lines[order]

    def sum(self, values: Tensor) -> Tensor:
        """Each entry's sum over this rank's elements."""
        lines = self.lines(tuple(range(values.ndim)))
        sums = values.reshape(lines.outer, lines.depth, lines.inner).sum(1).flatten()
        if lines.span == slice(0, self.size):
            return sums
        return sums.new_zeros(self.size).index_put((lines.index(sums.device),), sums, accumulate=True)

    def spread(self, coefficients: Tensor) -> Tensor:
        """Each local element's entry of `coefficients`."""
        shape = tuple(map(len, self.tables))
        lines = self.lines(tuple(range(len(shape))))
        own = coefficients[lines.span] if lines.span else coefficients.index_select(0, lines.index(coefficients.device))
        return own.view(lines.outer, 1, lines.inner).expand(-1, lines.depth, -1).reshape(shape)


def _lines(tables: Sequence[np.ndarray]) -> Lines:
    if not all(map(len, tables)):
        return Lines(0, 1, 1, np.zeros(0, dtype=np.int64))
    # Each dimension splits into an axis along which entries change, and runs within which they do not.
    axes: list[tuple[np.ndarray, bool]] = []
    for table in tables:
        run = math.gcd(len(table), *(np.flatnonzero(np.diff(table)) + 1).tolist())
        axes += [(table[::run] - table[0], False), (np.zeros(run, dtype=np.int64), True)]
    axes = [axis for axis in axes if len(axis[0]) > 1]
    inner, depth = list[np.ndarray](), 1
    while axes and not axes[-1][1]:
        inner.insert(0, axes.pop()[0])
    while axes and axes[-1][1]:
        depth *= len(axes.pop()[0])
    outer = [table for table, _ in axes]
    entries = reduce(np.add.outer, [*outer, *inner], np.array(sum(table[0] for table in tables))).ravel()
    return Lines(math.prod(map(len, outer)), depth, math.prod(map(len, inner)), entries.astype(np.int64))


class MatrixSums(NamedTuple):
    """One leaf's sums over each "row", "column" or "matrix", numbered block by block."""

    view: MatrixView
    blocks: tuple[Block, ...]
    over: str

    @classmethod
    def of(cls, view: MatrixView, blocks: Sequence[Block], over: str) -> "MatrixSums":
        if over == "long side":  # a leaf's blocks all take one side
            wide = any(x.rows < x.cols for x in blocks) and not any(x.rows > x.cols for x in blocks)
            over = "column" if wide else "row"
        return cls(view, tuple(blocks), over)

    def form(self, block: Block) -> tuple[tuple[int, ...], int]:
        """The shape of one matrix's sums, and how many elements each has."""
        if self.over == "matrix":
            return (), block.rows * block.cols
        return ((block.rows,), block.cols) if self.over == "row" else ((block.cols,), block.rows)

    def first(self, number: int) -> int:
        """How many entries lie before the block with this number."""
        return sum(block.count * math.prod(self.form(block)[0]) for block in self.blocks[:number])

    def entry_map(self, leaf: Leaf) -> EntryMap:
        tables = [np.zeros(size, dtype=np.int64) for size in leaf.shape]
        for block in self.blocks:
            batch, rows, cols = self.view.axes(leaf.shape, block)
            own = [np.full(block.stop - block.start, self.first(block.number)), *map(np.zeros_like, tables[1:])]
            weight = 1
            for axis in reversed(batch + {"row": rows, "column": cols, "matrix": ()}[self.over]):
                own[axis.dim] += np.arange(len(own[axis.dim])) // axis.step % axis.size * weight
                weight *= axis.size
            tables[0][block.start : block.stop], tables[1:] = own[0], own[1:]
        return EntryMap.of(leaf, tables, self.first(len(self.blocks)))
