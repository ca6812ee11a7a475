"""Which tiles a product computes, and in what order."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from .product import TILE, Product

# Tiles in flight should form a near square, so that they share operands in L2.
_BAND_ROWS = 16 * TILE


def tiles(entries: Iterable[tuple[int, int, int, int]]) -> np.ndarray:
    return np.array(list(entries), dtype=np.int32).reshape(-1, 4)


def lower_triangle(side: int, tile: int, depth: int) -> np.ndarray:
    return tiles((row, col, 0, depth) for row in range(0, side, tile) for col in range(0, row + 1, tile))


def rectangle(side: int, tile: int, length: int) -> np.ndarray:
    return tiles((row, col, 0, side) for row in range(0, side, tile) for col in range(0, length, TILE))


def widened(product: Product) -> Product:
    """With tiles of twice the width, which may reach above the diagonal or past the edge."""
    entries = product.tiles.copy()
    entries[:, 1] -= entries[:, 1] % (2 * TILE)
    return replace(product, tiles=np.unique(entries, axis=0), tile_shape=(TILE, 2 * TILE))


def work_list(product: Product) -> np.ndarray:
    """`(matrix, row, col, first k, end k)` for the whole batch: in each matrix the deepest first, then by bands."""
    row, col, first, end = product.tiles.T
    ordered, batch = product.tiles[np.lexsort((row, col, row // _BAND_ROWS, first - end))], product.a.batch
    return np.column_stack([np.arange(batch, dtype=np.int32).repeat(len(ordered)), np.tile(ordered, (batch, 1))])


def paired(work: np.ndarray) -> np.ndarray:
    """The list with entries `2i` and `2i + 1` equally deep, and from one column wherever that can be.

    A last field says whether to store the tile: one that finds no partner gets an idle copy of itself.
    """
    place = np.arange(len(work))
    column = work[:, [0, 2, 3, 4]]
    starts = np.flatnonzero(np.r_[True, (column[1:] != column[:-1]).any(1)])
    singles = starts[np.diff(starts, append=len(work)) % 2 == 1]
    depths, idle = work[singles, 4] - work[singles, 3], []
    for alike in (singles[depths == depth] for depth in np.unique(depths)):
        place[alike[1::2]] = alike[:-1:2]
        idle += list(alike[len(alike) // 2 * 2 :])
    stored = np.arange(len(work) + len(idle)) < len(work)
    both = np.column_stack([np.concatenate([work, work[idle]]), stored])
    return both[np.argsort(np.r_[place, idle], kind="stable")]
