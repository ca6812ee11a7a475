"""Which tiles a product computes, and in what order."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from .product import TILE, Product

# Tiles in flight should form a near square, so that they share operands in L2.
BAND_ROWS = 16 * TILE


def tiles(entries: Iterable[tuple[int, int, int, int]]) -> np.ndarray:
    return np.array(list(entries), dtype=np.int32).reshape(-1, 4)


def lower_triangle(side: int, tile: int, depth: int, part_depth: int = 0) -> np.ndarray:
    spans = list(pairwise([*range(0, depth, part_depth or depth), depth]))
    return tiles((i, j, *span) for span in spans for i in range(0, side, tile) for j in range(0, i + 1, tile))


def rectangle(side: int, tile: int, length: int) -> np.ndarray:
    return tiles((row, col, 0, side) for row in range(0, side, tile) for col in range(0, length, TILE))


def work_list(product: Product) -> np.ndarray:
    """`(matrix, row, col, first k, end k, target)` for the batch: in each matrix the deepest first, then by bands."""
    row, col, first, end = product.tiles.T
    ordered, batch = product.tiles[np.lexsort((row, col, row // BAND_ROWS, first, first - end))], product.a.batch
    matrices, entries = np.arange(batch, dtype=np.int32).repeat(len(ordered)), np.tile(ordered, (batch, 1))
    return np.column_stack([matrices, entries, product.target(matrices, entries[:, 2])])
