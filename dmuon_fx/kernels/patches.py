"""Shares a product's tiles out among the SM90 kernel's clusters, as patches of up to 4 × 4 boxes.

The four warpgroups of a cluster take a strip of the patch each, so its two blocks load B once for both. Strips end at
the diagonal, so patches differ in cost. All positions and sizes here count boxes.
"""

import heapq
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from .product import TILE, Product
from .tiling import BAND_ROWS

BOX = 64
WIDEST = 4
CLUSTER = 2

# In clock cycles: of a box's product, of loading a box while every SM does, and of a patch's start and end.
_PRODUCT, _LOAD, _OVERHEAD = 128, 190, 1200


class Patch(NamedTuple):
    matrix: int
    col: int
    width: int
    first: int
    end: int
    b_holds_a: int
    """On the diagonal of `XXᵀ`, A need not be loaded."""


class Strip(NamedTuple):
    row: int
    width: int


class Job(NamedTuple):
    cost: int
    patch: Patch
    strips: tuple[Strip, ...]


FIELDS = len(Patch._fields) + 2 * CLUSTER * len(Strip._fields)


def work_table(product: Product, clusters: int) -> np.ndarray:
    """`[cluster, turn]` holds a patch and its strips, or zeros.

    Each patch goes to the cluster that is free first. So neighbours start together, and share their operands in L2.
    """
    of_one = sorted(_jobs(product), key=_place)
    order = [(matrix, job) for matrix in range(product.a.batch) for job in of_one]
    order[-2 * clusters :] = sorted(order[-2 * clusters :], key=lambda entry: -entry[1].cost)
    queues: list[list[tuple[int, Job]]] = [[] for _ in range(clusters)]
    ends = [(0, cluster) for cluster in range(clusters)]
    for entry in order:
        end, cluster = ends[0]
        queues[cluster].append(entry)
        heapq.heapreplace(ends, (end + entry[1].cost, cluster))
    _level(product, queues)
    queues = [queue for queue in queues if queue]
    table = np.zeros((len(queues), max(map(len, queues)), FIELDS), dtype=np.int32)
    for turns, queue in zip(table, queues, strict=True):
        turns[: len(queue)] = [(matrix, *job.patch[1:], *sum(job.strips, ())) for matrix, job in queue]
    return table


def _place(job: Job) -> tuple[int, ...]:
    patch, row = job.patch, job.strips[0].row
    return patch.first - patch.end, row * BOX // BAND_ROWS, patch.col, row


def _jobs(product: Product) -> Iterator[Job]:
    """A patch is two rows of tiles, in two columns that are equally deep."""
    side = TILE // BOX
    tiles = sorted((first, end, col // WIDEST, row, col) for row, col, first, end in (product.tiles // BOX).tolist())
    for (first, end, _), columns in groupby(tiles, key=lambda tile: tile[:3]):
        places = [tile[3:] for tile in columns]
        left = min(col for _, col in places)
        widths = {
            row + n: col + (n + 1 if product.lower and row == col else side) - left
            for row, col in places
            for n in range(side)
        }
        strips = [Strip(*entry) for entry in widths.items()]
        for top in range(0, len(strips), 2 * CLUSTER):
            yield _job(product, left, first, end, strips[top : top + 2 * CLUSTER])


def _job(product: Product, col: int, first: int, end: int, strips: list[Strip]) -> Job:
    strips = sorted((strip for strip in strips if strip.width > 0), key=lambda strip: -strip.width)
    width, count = strips[0].width, len(strips)
    b_holds_a = (product.a, product.a_low) == (product.b, product.b_low)
    b_holds_a = b_holds_a and all(col <= strip.row < col + width for strip in strips)
    strips += [Strip(0, 0)] * (2 * CLUSTER - count)
    blocks = (strips[0], strips[3]), (strips[1], strips[2])  # evens out a triangle
    products = max(a.width + b.width for a, b in blocks) * (3 if product.b_low else 1)
    loads = (width + (0 if b_holds_a else count)) * (2 if product.b_low else 1)
    cost = _OVERHEAD + (end - first) * max(products * _PRODUCT, loads * _LOAD // CLUSTER)
    return Job(cost, Patch(0, col, width, first, end, b_holds_a), blocks[0] + blocks[1])


def _level(product: Product, queues: list[list[tuple[int, Job]]]) -> None:
    """While it helps, gives half of the patch that ends last to the cluster that is free first."""
    ends = [sum(job.cost for _, job in queue) for queue in queues]
    while True:
        last, free = ends.index(max(ends)), ends.index(min(ends))
        matrix, (cost, patch, strips) = queues[last][-1]
        if patch.width == 1:
            return
        cut, depth = patch.width // 2, (patch.first, patch.end)
        left = _job(product, patch.col, *depth, [Strip(row, min(width, cut)) for row, width in strips])
        right = _job(product, patch.col + cut, *depth, [Strip(row, width - cut) for row, width in strips])
        if max(ends[last] - cost + left.cost, ends[free] + right.cost) >= ends[last]:
            return
        queues[last][-1] = (matrix, left)
        queues[free].append((matrix, right))
        ends[last] += left.cost - cost
        ends[free] += right.cost
