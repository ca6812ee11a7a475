"""Batches of matrices of different shapes, for a schedule on torch operations.

Each batch costs many operations, and on a GPU waits milliseconds for its Cholesky factors. Small matrices are padded
into one: rows and columns of zeros stay zero and change nothing else, in the results or their derivatives.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...modes import vmap_size
from ...plan.plan import Fusion
from ..matrixwise import most_elements, use_of
from .tensor_cores import how_many_fit, suits_tensor_cores

# A batch's count · short² · long, up to which its products take less time than another batch's operations would.
_SMALL_ON_CPU = 1 << 18
_SMALL_ON_GPU = 1 << 30
_MOST_STACKED = 3 << 22  # elements
_MOST_PADDED = 1 << 27  # elements; copying more takes longer than the wait that it saves


def tensor_core_batches(fusions: Sequence[Fusion], limit: int) -> tuple[list[list[Fusion]], list[Fusion]]:
    """Batches of large matrices with one short side, which fit `limit` bytes; and the other groups."""
    batches: list[list[Fusion]] = []
    for group in _alike(fusions, by_short_side=True):
        first, schedule = group[0], use_of(group[0]).stage.schedule
        if schedule and suits_tensor_cores(batch_shape(first), first.leaf.work_dtype, first.leaf.device):
            group = sorted(group, key=lambda fusion: batch_shape(fusion)[1:])
            shapes = list(map(batch_shape, group))
            while group:
                count = how_many_fit(shapes, schedule, limit, _most_stacked(limit))
                batches.append(group[:count])
                group, shapes = group[count:], shapes[count:]
    taken = {fusion.leaf.index for batch in batches for fusion in batch}
    return batches, [fusion for fusion in fusions if fusion.leaf.index not in taken]


def small_stacks[T](fusions: Sequence[Fusion], keys: Sequence[T], limit: int) -> list[tuple[list[Fusion], T]]:
    """Neighbours with one shape and key, joined while copying them takes less time than operations of their own."""
    stacks = []
    for (shape, key), pairs in groupby(zip(fusions, keys, strict=True), lambda x: (batch_shape(x[0]), x[1])):
        alike, size = [fusion for fusion, _ in pairs], max(1, _most_stacked(limit) // math.prod(shape))
        stacks += [(alike[i : i + size], key) for i in range(0, len(alike), size)]
    return stacks


def same_short_sides(fusions: Sequence[Fusion], limit: int) -> list[list[Fusion]]:
    """On a GPU, the groups that are worth padding along their long sides."""

    def pays(group: list[Fusion]) -> bool:
        blocks = [use_of(x).blocks[0] for x in group]
        largest = max(blocks, key=lambda block: block.rows * block.cols)
        padded = sum(block.count for block in blocks) * largest.rows * largest.cols
        several_shapes = len({(block.rows, block.cols) for block in blocks}) > 1
        room = most_elements(group[0], [largest], limit) * 2 // 3  # padding keeps two more copies
        return group[0].leaf.device.type == "cuda" and several_shapes and padded <= min(_MOST_PADDED, room)

    return list(filter(pays, _alike(fusions, by_short_side=True)))


def padded_batches(fusions: Sequence[Fusion]) -> list[list[Fusion]]:
    """For derivatives and vmap: the smallest groups, in batches that each have several shapes."""
    batches: list[list[Fusion]] = []
    for group in _alike(fusions, by_short_side=False):
        budget = (_SMALL_ON_CPU if group[0].leaf.device.type == "cpu" else _SMALL_ON_GPU) // max(1, vmap_size())
        batch: list[Fusion] = []
        count = longest = 0
        for fusion in sorted(group, key=_sides):
            short, long, more = _sides(fusion)
            count, longest = count + more, max(longest, long)
            if count * short**2 * longest > budget:
                break
            batch.append(fusion)
        if len(set(map(_sides, batch))) > 1:
            batches.append(batch)
    return batches


def map_padded(fusions: Sequence[Fusion], updates: Sequence[Tensor]) -> list[Tensor]:
    """Each group's matrixwise result."""
    uses = [fusion.matrix for fusion in fusions if fusion.matrix]
    shorts, longs, counts = zip(*map(_sides, fusions), strict=True)
    margins = [(0, max(longs) - long, 0, max(shorts) - short) for short, long in zip(shorts, longs, strict=True)]
    parts = []
    for use, update, margin in zip(uses, updates, margins, strict=True):
        x = use.view.read(update, use.blocks[0])
        x = x.mT if use.blocks[0].rows > use.blocks[0].cols else x
        parts.append(pad(x, margin) if any(margin) else x)
    outputs, results = uses[0].stage.fn(torch.cat(parts)).split_with_sizes(counts), []
    for use, update, margin, x in zip(uses, updates, margins, outputs, strict=True):
        x = pad(x, [-size for size in margin]) if any(margin) else x
        results.append(use.view.write(x.mT if use.blocks[0].rows > use.blocks[0].cols else x, update.shape))
    return results


def _most_stacked(limit: int) -> int:
    return min(_MOST_STACKED, limit // 64)


def batch_shape(*alike: Fusion) -> tuple[int, int, int]:
    (block,) = use_of(alike[0]).blocks
    return len(alike) * block.count, block.rows, block.cols


def _sides(fusion: Fusion) -> tuple[int, int, int]:
    """The short side, the long side and the number of matrices."""
    count, rows, cols = batch_shape(fusion)
    return min(rows, cols), max(rows, cols), count


def _alike(fusions: Sequence[Fusion], by_short_side: bool) -> Iterable[list[Fusion]]:
    """Of the groups that take one block through a schedule."""
    alike: dict[tuple[object, ...], list[Fusion]] = {}
    for x in fusions:
        if x.matrix and x.matrix.stage.schedule and len(x.matrix.blocks) == 1:
            kind = x.matrix.position, x.leaf.work_dtype, x.leaf.device, by_short_side and _sides(x)[0]
            alike.setdefault(kind, []).append(x)
    return alike.values()
