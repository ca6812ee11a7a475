"""Which box of a tensor each rank holds."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class RankGroup:
    """Ranks that issue collectives together."""

    ranks: tuple[int, ...]
    """Global ranks. Arrays over a group are in this order."""
    me: int
    """This rank's place in `ranks`."""
    handle: Any
    """Their process group, or None if the user's meshes have none for them."""

    def __len__(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: object) -> "RankGroup":
        return self  # a process group cannot be copied


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    group: RankGroup
    mesh_shape: tuple[int, ...]
    mesh_ranks: tuple[int, ...]
    """The mesh's global ranks, row by row."""
    cuts: tuple[tuple[int, ...], ...]
    """For each dimension of the tensor, the mesh dimensions that chunk it, outermost first."""
    copies: tuple[RankGroup, ...] = ()
    """A sum over each in turn reaches the ranks that hold the same box as this one."""

    @classmethod
    def replicated(cls, shape: tuple[int, ...], group: RankGroup) -> "Layout":
        return cls(shape, group, (len(group),), group.ranks, ((),) * len(shape), (group,))

    @property
    def shards(self) -> int:
        """How many distinct boxes there are, empty ones included."""
        return math.prod(self.mesh_shape[axis] for axes in self.cuts for axis in axes)

    @property
    def replicas(self) -> int:
        return len(self.group) // self.shards

    @cached_property
    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each rank's corner and shape, as `[ranks, dimensions]`. A cut is `torch.chunk`'s: 5 by 4 is 2, 2, 1, 0."""
        shapes = np.tile(np.array(self.shape, dtype=np.int64), (len(self.group), 1))
        corners = np.zeros_like(shapes)
        for dim, axes in enumerate(self.cuts):
            for axis in axes:
                chunk = -(-shapes[:, dim] // self.mesh_shape[axis])
                skipped = np.minimum(chunk * self._coordinates[axis], shapes[:, dim])
                corners[:, dim] += skipped
                shapes[:, dim] = np.minimum(chunk, shapes[:, dim] - skipped)
        return corners, shapes

    @cached_property
    def replica(self) -> np.ndarray:
        """For each rank, which copy of the tensor its box belongs to."""
        copy = np.zeros(len(self.group), dtype=np.int64)
        for axis, size in enumerate(self.mesh_shape):
            if not any(axis in axes for axes in self.cuts):
                copy = copy * size + self._coordinates[axis]
        return copy

    @cached_property
    def copying(self) -> tuple[object, ...]:
        """Equal for layouts whose replicas are the same sets of ranks. It does not depend on who asks."""
        uncut = [axis for axis, size in enumerate(self.mesh_shape) if size > 1 and axis not in sum(self.cuts, ())]
        return (self.mesh_shape, self.mesh_ranks, *uncut) if uncut else ()

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(self.boxes[1][self.group.me].tolist())

    def local_rows(self, start: int, stop: int) -> tuple[int, int]:
        """Where rows `start:stop` of the tensor lie in this rank's shard."""
        if not self.shape:
            return start, stop
        first, rows = int(self.boxes[0][self.group.me, 0]), self.local_shape[0]
        return min(max(start - first, 0), rows), min(max(stop - first, 0), rows)

    def boxes_in(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Each rank's box within `tensor[start:stop]`."""
        corners, shapes = (array.copy() for array in self.boxes)
        ends = np.clip(corners[:, 0] + shapes[:, 0], start, stop) - start
        corners[:, 0] = np.clip(corners[:, 0], start, stop) - start
        shapes[:, 0] = ends - corners[:, 0]
        return corners, shapes

    @cached_property
    def _coordinates(self) -> tuple[np.ndarray, ...]:
        by_rank = np.argsort(self.mesh_ranks)
        places = by_rank[np.searchsorted(self.mesh_ranks, self.group.ranks, sorter=by_rank)]
        return np.unravel_index(places, self.mesh_shape)
