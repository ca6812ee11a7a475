"""Which box of a tensor each rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class RankGroup:
    """Ranks that issue collectives together: a grid with one of the user's process groups along each axis."""

    ranks: tuple[int, ...]
    """Global ranks, row by row. Arrays over a group are in this order."""
    me: int
    """This rank's place in `ranks`."""
    sizes: tuple[int, ...] = ()
    """The grid's shape. No axis has length 1, so a rank on its own has none."""
    handles: tuple[Any, ...] = ()
    """This rank's process group along each axis."""

    def __len__(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: object) -> "RankGroup":
        return self  # a process group cannot be copied

    @cached_property
    def coordinates(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.me, self.sizes)))

    def places_along(self, axes: Sequence[int]) -> np.ndarray:
        """The places of the ranks that differ from this one only along these axes."""
        here = tuple(slice(None) if axis in axes else at for axis, at in enumerate(self.coordinates))
        return np.arange(len(self)).reshape(self.sizes)[here].ravel()

    def along(self, axes: Sequence[int]) -> "RankGroup":
        """Those ranks. With no axes, this one alone."""
        places = self.places_along(axes).tolist()
        sizes, handles = (tuple(own[axis] for axis in axes) for own in (self.sizes, self.handles))
        return RankGroup(tuple(self.ranks[place] for place in places), places.index(self.me), sizes, handles)


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    group: RankGroup
    """All the ranks of the mesh."""
    mesh_shape: tuple[int, ...]
    mesh_ranks: tuple[int, ...]
    """The mesh's global ranks, row by row."""
    cuts: tuple[tuple[int, ...], ...]
    """For each dimension of the tensor, the mesh dimensions that chunk it, outermost first."""
    shard_group: RankGroup
    """The ranks that hold this rank's copy of the tensor between them."""
    replica_group: RankGroup
    """The ranks that hold the same box as this one."""

    @classmethod
    def replicated(cls, shape: tuple[int, ...], group: RankGroup) -> "Layout":
        return cls(shape, group, (len(group),), group.ranks, ((),) * len(shape), group.along(()), group)

    @property
    def shards(self) -> int:
        """How many distinct boxes there are, empty ones included."""
        return len(self.shard_group)

    @property
    def replicas(self) -> int:
        return len(self.replica_group)

    @property
    def shards_meet_directly(self) -> bool:
        """Whether one process group holds just the shard group's ranks."""
        whole = self.group if self.group.ranks == self.shard_group.ranks else self.shard_group
        return len(whole.sizes) <= 1

    @cached_property
    def cut_axes(self) -> tuple[int, ...]:
        """The mesh dimensions along which boxes differ."""
        return tuple(sorted(axis for axes in self.cuts for axis in axes if self.mesh_shape[axis] > 1))

    @cached_property
    def rank_grid(self) -> np.ndarray:
        """The mesh's global ranks as `[replicas, shards]`. Unlike the groups, it is the same on every rank."""
        mesh = np.reshape(self.mesh_ranks, self.mesh_shape)
        return np.moveaxis(mesh, self.cut_axes, range(-len(self.cut_axes), 0)).reshape(self.replicas, self.shards)

    @cached_property
    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Corners and shapes over `group`, as `[ranks, dimensions]`. A cut is `torch.chunk`'s: 5 by 4 is 2, 2, 1, 0."""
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
    def local_shape(self) -> tuple[int, ...]:
        return tuple(self.boxes[1][self.group.me].tolist())

    def local_rows(self, start: int, stop: int) -> tuple[int, int]:
        """Where rows `start:stop` of the tensor lie in this rank's shard."""
        if not self.shape:
            return start, stop
        first, rows = int(self.boxes[0][self.group.me, 0]), self.local_shape[0]
        return min(max(start - first, 0), rows), min(max(stop - first, 0), rows)

    def boxes_in(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The box within `tensor[start:stop]` of each rank of `shard_group`."""
        corners, shapes = (array[self._shard_places] for array in self.boxes)
        ends = np.clip(corners[:, 0] + shapes[:, 0], start, stop) - start
        corners[:, 0] = np.clip(corners[:, 0], start, stop) - start
        shapes[:, 0] = ends - corners[:, 0]
        return corners, shapes

    def held_in(self, start: int, stop: int) -> np.ndarray:
        """How many elements each of those boxes has."""
        if (start, stop) not in self._held:  # layers repeat, and share their layouts
            self._held[start, stop] = self.boxes_in(start, stop)[1].prod(1)
        return self._held[start, stop]

    @cached_property
    def _held(self) -> dict[tuple[int, int], np.ndarray]:
        return {}

    @cached_property
    def _shard_places(self) -> np.ndarray:
        return _places(self.shard_group.ranks, self.group.ranks)

    @cached_property
    def _coordinates(self) -> tuple[np.ndarray, ...]:
        return np.unravel_index(_places(self.group.ranks, self.mesh_ranks), self.mesh_shape)


def _places(ranks: tuple[int, ...], among: tuple[int, ...]) -> np.ndarray:
    order = np.argsort(among)
    return order[np.searchsorted(among, ranks, sorter=order)]
