"""Finds the reductions that the GPU kernels can run inside their matrices' buckets.

The plan stores the polar factors, reads them for the sums, and reads them again to finish. Merged, they never leave
the workspace.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..plan.plan import Call, Fusion, Pass, Phase, Read
from .eligibility import kernel_order
from .step import Step


@dataclass(frozen=True, eq=False)
class Merged(Pass):
    reads: Mapping[int, Sequence[Read]]
    """By leaf, the reads that run between its polar factor and its `after` rules."""


def merge_reductions(step: Step) -> Sequence[Phase]:
    phases = step.plan.phases
    end = max((i for i, phase in enumerate(phases) if isinstance(phase, Pass)), default=0)
    if step.plan.groups or not step.plain or not step.plan.on_one_device or not end:
        return phases
    sources: dict[int, Fusion] = {}
    reads: dict[int, list[Read]] = {}
    for phase in phases[:end]:
        for leaf in phase.leaves if isinstance(phase, Call) else (x.leaf for x in phase.fusions):
            if isinstance(phase, Read):
                reads.setdefault(leaf.index, []).append(phase)
            else:
                sources.pop(leaf.index, None)
                reads.pop(leaf.index, None)
        sources |= {x.leaf.index: x for x in phase.fusions if x.narrow} if isinstance(phase, Pass) else {}

    last = phases[end]
    assert isinstance(last, Pass)
    merged: dict[int, Fusion] = {}
    for fusion in last.fusions:
        if (source := sources.get(fusion.leaf.index)) and not fusion.matrix and fusion.leaf.index in reads:
            whole = replace(source, after=fusion.before, final=fusion.final)
            own = reads[fusion.leaf.index]
            if all(_fits(read, source) for read in own) and not isinstance(kernel_order(step, whole), str):
                merged[fusion.leaf.index] = whole
    # A read is merged for all its leaves or for none.
    while partly := [x for i in merged for x in reads[i] if not merged.keys() >= x.reductions[0].views.keys()][:1]:
        merged = {i: fusion for i, fusion in merged.items() if partly[0] not in reads[i]}
    if not merged:
        return phases

    gone = {read for i in merged for read in reads[i]}
    earlier: list[Phase] = []
    for phase in (phase for phase in phases[:end] if phase not in gone):
        if not isinstance(phase, Pass):
            earlier.append(phase)
        elif left := tuple(x for x in phase.fusions if x.leaf.index not in merged or x is not sources[x.leaf.index]):
            earlier.append(Pass(left))
    fusions = tuple(merged.get(fusion.leaf.index, fusion) for fusion in last.fusions)
    return [*earlier, Merged(fusions, {i: reads[i] for i in merged}), *phases[end + 1 :]]


def _fits(read: Read, fusion: Fusion) -> bool:
    """Whether the reduction sees the same matrices as the matrixwise stage, or their transposes."""
    (reduce, *_), matrix = read.reductions, fusion.matrix
    if not matrix or fusion.leaf.index not in reduce.views or reduce.stage.vectors:
        return False
    (view, blocks, _), shape = reduce.views[fusion.leaf.index], fusion.leaf.shape
    if [(x.start, x.stop) for x in blocks] != [(x.start, x.stop) for x in matrix.blocks]:
        return False
    pairs = ((view.axes(shape, x), matrix.view.axes(shape, y)) for x, y in zip(blocks, matrix.blocks, strict=True))
    return all(ours in ((batch, rows, cols), (batch, cols, rows)) for ours, (batch, rows, cols) in pairs)
