"""Orthogonalizes small matrices of different shapes as one batch, where operations cost more than their arithmetic.

Rows and columns of zeros stay zero and change nothing else, so the results and all their derivatives are the same.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.schedules import Schedule
from ..modes import member_count
from ..plan import Run

# A batch's count · short² · long, up to which its products take less time than another batch's operations would.
_SMALL_ON_CPU = 1 << 18
_SMALL_ON_GPU = 1 << 30


def padded_batches(runs: Sequence[Run]) -> list[list[Run]]:
    """Some of the runs, in batches that each have several shapes."""
    alike: dict[tuple[object, ...], list[Run]] = {}
    for run in runs:
        if run.matrix and len(run.matrix.slabs) == 1 and isinstance(run.matrix.stage.identity, Schedule):
            alike.setdefault((run.matrix.position, run.leaf.work_dtype, run.leaf.device), []).append(run)
    batches: list[list[Run]] = []
    for group in alike.values():
        budget = (_SMALL_ON_CPU if group[0].leaf.device.type == "cpu" else _SMALL_ON_GPU) // max(1, member_count())
        batch: list[Run] = []
        count = longest = 0
        for run in sorted(group, key=_sides):
            short, long, more = _sides(run)
            count, longest = count + more, max(longest, long)
            if count * short**2 * longest > budget:
                break
            batch.append(run)
        if len(set(map(_sides, batch))) > 1:
            batches.append(batch)
    return batches


def map_padded(runs: Sequence[Run], updates: Sequence[Tensor]) -> list[Tensor]:
    """Each run's matrixwise result."""
    uses = [run.matrix for run in runs if run.matrix]
    shorts, longs, counts = zip(*map(_sides, runs), strict=True)
    margins = [(0, max(longs) - long, 0, max(shorts) - short) for short, long in zip(shorts, longs, strict=True)]
    parts = []
    for use, update, margin in zip(uses, updates, margins, strict=True):
        x = use.reading.read(update, use.slabs[0])
        x = x.mT if use.slabs[0].rows > use.slabs[0].cols else x
        parts.append(pad(x, margin) if any(margin) else x)
    outputs, results = uses[0].stage.fn(torch.cat(parts)).split_with_sizes(counts), []
    for use, update, margin, x in zip(uses, updates, margins, outputs, strict=True):
        x = pad(x, [-size for size in margin]) if any(margin) else x
        results.append(use.reading.write(x.mT if use.slabs[0].rows > use.slabs[0].cols else x, update.shape))
    return results


def _sides(run: Run) -> tuple[int, int, int]:
    """The short side, the long side and the number of matrices."""
    assert run.matrix
    (slab,) = run.matrix.slabs
    return min(slab.rows, slab.cols), max(slab.rows, slab.cols), slab.count
