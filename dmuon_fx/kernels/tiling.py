"""Which tiles a product computes, and in what order."""

from collections.abc import Iterable

import numpy as np

from .product import TILE, Product

# Tiles in flight should form a near square, so that they share operands in L2.
_BAND_ROWS = 12 * TILE


def tiles(entries: Iterable[tuple[int, int, int, int]]) -> np.ndarray:
    return np.array(list(entries), dtype=np.int32).reshape(-1, 4)


def lower_triangle(side: int, tile: int, depth: int) -> np.ndarray:
    return tiles((row, col, 0, depth) for row in range(0, side, tile) for col in range(0, row + 1, tile))


def rectangle(side: int, tile: int, length: int) -> np.ndarray:
    return tiles((row, col, 0, side) for row in range(0, side, tile) for col in range(0, length, TILE))


def has_even_depth(product: Product) -> bool:
    return not np.ptp(product.tiles[:, 3] - product.tiles[:, 2])


def work_list(product: Product) -> np.ndarray:
    """`(matrix, row, col, first k, end k)` for the whole batch, in the order to run them.

    Uneven tiles go longest first. Even ones go in bands, with as many entries `2i` and `2i + 1` as possible in one
    column, so that a pair of blocks can load their common operand once.
    """
    row, col, first, end = product.tiles.T
    band = row // _BAND_ROWS
    even = has_even_depth(product)
    order = np.lexsort((row, col, band) if even else (col, first - end))
    count, batch = len(order), product.a.batch
    work = np.column_stack([np.arange(batch, dtype=np.int32).repeat(count), np.tile(product.tiles[order], (batch, 1))])
    if not even:
        return work
    _, starts, sizes = np.unique(np.column_stack([band, col])[order], axis=0, return_index=True, return_counts=True)
    unpaired = (starts[sizes % 2 == 1] + count * np.arange(batch)[:, None]).ravel()
    place = np.arange(len(work))
    paired = len(unpaired) // 2 * 2
    place[unpaired[1:paired:2]] = unpaired[0:paired:2]
    place[unpaired[paired:]] = len(work)
    return work[np.argsort(place, kind="stable")]
