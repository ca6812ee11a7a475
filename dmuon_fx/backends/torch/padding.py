"""Orthogonalizes small matrices of different shapes as one batch, where operations cost more than their arithmetic.

Rows and columns of zeros stay zero and change nothing else, so the results and all their derivatives are the same.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...modes import vmap_size
from ...plan.plan import Fusion

# A batch's count · short² · long, up to which its products take less time than another batch's operations would.
_SMALL_ON_CPU = 1 << 18
_SMALL_ON_GPU = 1 << 30


def padded_batches(fusions: Sequence[Fusion]) -> list[list[Fusion]]:
    """Some of the groups, in batches that each have several shapes."""
    alike: dict[tuple[object, ...], list[Fusion]] = {}
    for fusion in fusions:
        if fusion.matrix and len(fusion.matrix.blocks) == 1 and fusion.matrix.stage.schedule:
            alike.setdefault((fusion.matrix.position, fusion.leaf.work_dtype, fusion.leaf.device), []).append(fusion)
    batches: list[list[Fusion]] = []
    for group in alike.values():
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


def _sides(fusion: Fusion) -> tuple[int, int, int]:
    """The short side, the long side and the number of matrices."""
    assert fusion.matrix
    (block,) = fusion.matrix.blocks
    return min(block.rows, block.cols), max(block.rows, block.cols), block.count
