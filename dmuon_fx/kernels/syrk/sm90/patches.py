"""Shares a product's tiles out among the SM90 kernel's clusters, as patches of up to 4 × 4 boxes.

The four warpgroups of a cluster take a strip of the patch each, so its two blocks load B once for both. Strips end at
the diagonal, so patches differ in cost. All positions and sizes here count boxes.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..product import TILE, Product
from ..tiling import BAND_ROWS

BOX = 64
WIDEST = 4
CLUSTER = 2

# Clock cycles on an H100: of a box's product, of loading a box from L2, of the shortest step, and between patches.
_PRODUCT, _LOAD, _STEP, _OVERHEAD = 128, 190, 400, 2500
_DIAGONAL = 1.05  # a patch there runs ahead of the others, and so waits for device memory
_BOXES_A_CYCLE = 0.2  # from device memory, for the whole GPU
_CACHED_BYTES = 16 << 20  # what one operand can count on in L2


class Patch(NamedTuple):
    matrix: int
    target: int
    col: int
    width: int
    first: int
    end: int
    b_holds_a: int
    """On the diagonal of `XXᵀ`, A need not be loaded."""
    skip: int = 0
    """The sum starts this many steps in, and wraps around."""


class Strip(NamedTuple):
    row: int
    width: int


FIELDS = len(Patch._fields) + 2 * CLUSTER * len(Strip._fields)


class _Area(NamedTuple):
    """A patch of any one matrix."""

    col: int
    first: int
    end: int
    strips: tuple[Strip, ...]

    @property
    def depth(self) -> int:
        return self.end - self.first

    @property
    def width(self) -> int:
        return max(strip.width for strip in self.strips)

    def columns(self, start: int, stop: int) -> "_Area":
        strips = tuple(Strip(row, min(width, stop) - start) for row, width in self.strips if width > start)
        return self._replace(col=self.col + start, strips=strips)


class _Job(NamedTuple):
    area: _Area
    cost: float
    b_holds_a: bool
    strips: tuple[int, ...]
    """Each warpgroup's row and width."""


_Queue = list[tuple[int, _Job]]


def work_table(product: Product, clusters: int) -> np.ndarray:
    """`[cluster, turn]` holds a patch and its strips, or zeros.

    Each patch goes to the cluster that is free first. So neighbours start together, and share their operands in L2.
    """
    areas = sorted(_areas(product), key=lambda x: (-x.depth, x.first, x.strips[0].row * BOX // BAND_ROWS, x.col))
    busy = min(clusters, product.a.batch * len(areas))
    job = partial(_job, product, _traffic(product) * busy / _BOXES_A_CYCLE / sum(x.depth * x.width for x in areas))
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
    """With a `period`, a patch turns its sum to meet the other clusters halfway, and so finds their loads in L2."""
    time = 0.0
    for matrix, (area, cost, b_holds_a, strips) in queue:
        skip = round((time + (cost - period) / 2) / period * area.depth) % area.depth if period else 0
        target = product.target(matrix, area.first * BOX)
        yield *Patch(matrix, target, area.col, area.width, area.first, area.end, b_holds_a, skip), *strips
        time += cost


def _areas(product: Product) -> Iterator[_Area]:
    """Each is up to two rows of tiles, in two columns that are equally deep. A split one has room for one column."""
    side = TILE // BOX
    widest = side if product.b_low else WIDEST
    tiles = sorted((first, end, col // widest, row, col) for row, col, first, end in (product.tiles // BOX).tolist())
    for (first, end, _), columns in groupby(tiles, key=lambda tile: tile[:3]):
        places = [tile[3:] for tile in columns]
        left = min(col for _, col in places)
        widths = {
            row + n: col + (n + 1 if product.lower and row == col else side) - left
            for row, col in places
            for n in range(side)
        }
        strips = tuple(Strip(*entry) for entry in widths.items())
        for top in range(0, len(strips), 2 * CLUSTER):
            yield _Area(left, first, end, strips[top : top + 2 * CLUSTER])


def _overwrites_own_operand(product: Product, area: _Area) -> bool:
    """Then one half of it could overwrite what the other has yet to read."""
    in_place = product.a == product.out or (product.a_low is not None and product.a_low == product.out_low)
    return in_place and area.first < area.col + area.width and area.col < area.end


def _traffic(product: Product) -> int:
    """The fewest boxes that one matrix moves to and from device memory."""
    side, depths = TILE // BOX, dict[tuple[bool, int, int], int]()
    other = product.a != product.b
    for row, col, first, end in (product.tiles // BOX).tolist():
        part = product.target(0, first * BOX)
        for line in ((False, row, part), (other, col, part)):
            depths[line] = max(depths.get(line, 0), end - first)
    planes = 1 + product.mirror + sum(plane != product.a for _, plane in product.addends)
    return sum(depths.values()) * side * (2 if product.b_low else 1) + len(product.tiles) * side**2 * planes


def _job(product: Product, memory_cycles: float, area: _Area) -> _Job:
    """`memory_cycles` is a column's share in a step. Where rows are few, it sets the pace."""
    width = area.width
    b_holds_a = (product.a, product.a_low) == (product.b, product.b_low)
    b_holds_a = b_holds_a and all(area.col <= strip.row < area.col + width for strip in area.strips)
    strips = sorted(area.strips, key=lambda strip: -strip.width) + [Strip(0, 0)] * (2 * CLUSTER - len(area.strips))
    blocks = [(strips[n], strips[-1 - n]) for n in range(CLUSTER)]  # evens out a triangle
    products = max(a.width + b.width for a, b in blocks) * (3 if product.b_low else 1)
    loads = (width + (0 if b_holds_a else len(area.strips))) * (2 if product.b_low else 1) / CLUSTER
    busy = products * _PRODUCT * (_DIAGONAL if b_holds_a else 1)
    cost = _OVERHEAD + area.depth * max(busy, loads * _LOAD, _STEP, width * memory_cycles)
    return _Job(area, cost, b_holds_a, tuple(field for block in blocks for strip in block for field in strip))


def _level(queues: Sequence[_Queue], job: Callable[[_Area], _Job]) -> None:
    """While it helps, gives half of the patch that ends last to the cluster that is free first."""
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
