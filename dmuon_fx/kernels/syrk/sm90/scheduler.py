"""The static tile scheduler: shares a product out among the SM90 kernel's clusters, as a table of cluster tiles.

The four warpgroups of a cluster take one row of a cluster tile each, so its two blocks load B once for both. Rows end
at the diagonal, so cluster tiles differ in cost. All positions and sizes here count TMA tiles.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..product import TILE, Product
from ..tiling import BAND_ROWS
from .interface import CLUSTER, FIELDS, TMA_TILE, WIDEST, ClusterTile, WarpgroupTile

# Clock cycles on an H100: of a TMA tile's product, of loading one from L2, of the shortest k step, and between turns.
_PRODUCT, _LOAD, _STEP, _OVERHEAD = 128, 190, 400, 2500
_DIAGONAL = 1.05  # a cluster tile there runs ahead of the others, and so waits for device memory
_TILES_A_CYCLE = 0.2  # from device memory, for the whole GPU
_CACHED_BYTES = 16 << 20  # what one operand can count on in L2


class _Area(NamedTuple):
    """A cluster tile of any one matrix."""

    col: int
    first: int
    end: int
    rows: tuple[WarpgroupTile, ...]

    @property
    def depth(self) -> int:
        return self.end - self.first

    @property
    def width(self) -> int:
        return max(own.width for own in self.rows)

    def columns(self, start: int, stop: int) -> "_Area":
        rows = tuple(WarpgroupTile(row, min(width, stop) - start) for row, width in self.rows if width > start)
        return self._replace(col=self.col + start, rows=rows)


class _Job(NamedTuple):
    area: _Area
    cost: float
    b_holds_a: bool
    rows: tuple[int, ...]
    """Each warpgroup's row and width."""


_Queue = list[tuple[int, _Job]]


def usable_clusters(product: Product, processors: int, spare: float) -> int:
    """Large products are bound by power, so they lose little by leaving this share of the SMs to other streams."""
    if product.a.batch * len(product.tiles) >= 4 * processors:
        processors -= int(processors * spare)
    return max(processors // CLUSTER, 1)


def work_table(product: Product, clusters: int) -> np.ndarray:
    """`[cluster, turn]` holds a cluster tile and its warpgroup tiles, or zeros.

    Each goes to the cluster that is free first. So neighbours start together, and share their operands in L2.
    """
    areas = sorted(_areas(product), key=lambda x: (-x.depth, x.first, x.rows[0].row * TMA_TILE // BAND_ROWS, x.col))
    busy = min(clusters, product.a.batch * len(areas))
    job = partial(_job, product, _traffic(product) * busy / _TILES_A_CYCLE / sum(x.depth * x.width for x in areas))
    jobs = list(map(job, areas))
    order = [(matrix, one) for matrix in range(product.a.batch) for one in jobs]
    order[-2 * clusters :] = sorted(order[-2 * clusters :], key=lambda entry: -entry[1].area.depth)
    queues: list[_Queue] = [[] for _ in range(clusters)]
    ends = [(0.0, cluster) for cluster in range(clusters)]
    for entry in order:
        end, cluster = ends[0]
        queues[cluster].append(entry)
        heapq.heapreplace(ends, (end + entry[1].cost, cluster))
    if not any(_overwrites_own_operand(product, area) for area in areas):
        _level(queues, job)
    table = np.zeros((sum(map(bool, queues)), max(map(len, queues)), FIELDS), dtype=np.int32)
    overflows_cache = product.a.matrix_bytes >= _CACHED_BYTES and len({(x.first, x.end) for x in areas}) == 1
    period = max(one.cost for one in jobs) if overflows_cache else None
    for turns, queue in zip(table, filter(None, queues), strict=True):
        turns[: len(queue)] = list(_entries(product, queue, period))
    return table


def _entries(product: Product, queue: _Queue, period: float | None) -> Iterator[tuple[int, ...]]:
    """With a `period`, a tile rotates its sum to meet the other clusters halfway, and so finds their loads in L2."""
    time = 0.0
    for matrix, (area, cost, b_holds_a, rows) in queue:
        skip = round((time + (cost - period) / 2) / period * area.depth) % area.depth if period else 0
        target = product.target(matrix, area.first * TMA_TILE)
        yield *ClusterTile(matrix, target, area.col, area.width, area.first, area.end, b_holds_a, skip), *rows
        time += cost


def _areas(product: Product) -> Iterator[_Area]:
    """Each is up to two rows of the product's tiles, in two equally deep columns, or in one if it is split."""
    side = TILE // TMA_TILE
    widest = side if product.b_low else WIDEST
    tiles = sorted(
        (first, end, col // widest, row, col) for row, col, first, end in (product.tiles // TMA_TILE).tolist()
    )
    for (first, end, _), columns in groupby(tiles, key=lambda tile: tile[:3]):
        places = [tile[3:] for tile in columns]
        left = min(col for _, col in places)
        widths = {
            row + n: col + (n + 1 if product.lower and row == col else side) - left
            for row, col in places
            for n in range(side)
        }
        rows = tuple(WarpgroupTile(*entry) for entry in widths.items())
        for top in range(0, len(rows), 2 * CLUSTER):
            yield _Area(left, first, end, rows[top : top + 2 * CLUSTER])


def _overwrites_own_operand(product: Product, area: _Area) -> bool:
    """Then one half of it could overwrite what the other has yet to read."""
    in_place = product.a == product.out or (product.a_low is not None and product.a_low == product.out_low)
    return in_place and area.first < area.col + area.width and area.col < area.end


def _traffic(product: Product) -> int:
    """The fewest TMA tiles that one matrix moves to and from device memory."""
    side, depths = TILE // TMA_TILE, dict[tuple[bool, int, int], int]()
    other = product.a != product.b
    for row, col, first, end in (product.tiles // TMA_TILE).tolist():
        part = product.target(0, first * TMA_TILE)
        for line in ((False, row, part), (other, col, part)):
            depths[line] = max(depths.get(line, 0), end - first)
    passes = 1 + product.mirror + sum(x != product.a for _, x in product.addends)
    return sum(depths.values()) * side * (2 if product.b_low else 1) + len(product.tiles) * side**2 * passes


def _job(product: Product, memory_cycles: float, area: _Area) -> _Job:
    """`memory_cycles` is a column's share in a k step. Where rows are few, it sets the pace."""
    width = area.width
    b_holds_a = (product.a, product.a_low) == (product.b, product.b_low)
    b_holds_a = b_holds_a and all(area.col <= own.row < area.col + width for own in area.rows)
    rows = sorted(area.rows, key=lambda own: -own.width) + [WarpgroupTile(0, 0)] * (2 * CLUSTER - len(area.rows))
    blocks = [(rows[n], rows[-1 - n]) for n in range(CLUSTER)]  # evens out a triangle
    products = max(a.width + b.width for a, b in blocks) * (3 if product.b_low else 1)
    loads = (width + (0 if b_holds_a else len(area.rows))) * (2 if product.b_low else 1) / CLUSTER
    busy = products * _PRODUCT * (_DIAGONAL if b_holds_a else 1)
    cost = _OVERHEAD + area.depth * max(busy, loads * _LOAD, _STEP, width * memory_cycles)
    return _Job(area, cost, b_holds_a, tuple(field for block in blocks for own in block for field in own))


def _level(queues: Sequence[_Queue], job: Callable[[_Area], _Job]) -> None:
    """While it helps, gives half of the tile that ends last to the cluster that is free first."""
    ends = [sum(one.cost for _, one in queue) for queue in queues]
    while True:
        last, free = ends.index(max(ends)), ends.index(min(ends))
        matrix, (area, cost, *_) = queues[last][-1]
        if area.width == 1:
            return
        left, right = job(area.columns(0, area.width // 2)), job(area.columns(area.width // 2, WIDEST))
        if max(ends[last] - cost + left.cost, ends[free] + right.cost) >= ends[last]:
            return
        queues[last][-1] = (matrix, left)
        queues[free].append((matrix, right))
        ends[last] += left.cost - cost
        ends[free] += right.cost
