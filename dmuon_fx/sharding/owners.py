"""Which matrices must be exchanged, and the owner of each: the rank that computes on it for the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..cache import LruCache
from ..plan.layout import Layout
from ..plan.matrices import Block
from ..plan.plan import Fusion, Pass, Phase, Plan
from .costs import flops
from .group import covering


@dataclass(frozen=True, eq=False)
class Exchange(Pass):
    """A pass over leaves with matrices that several ranks hold. It has the same leaves on each of those ranks."""

    rounds: LruCache[Any] = field(default_factory=lambda: LruCache(4))
    """By the settings that they were planned for."""


class Assignment(NamedTuple):
    """A block of a leaf, and where it is computed."""

    fusion: Fusion
    block: Block
    held: np.ndarray
    """How many of the block's elements each rank of the shard group holds."""
    owner: int
    """A place in the shard group."""
    replica: int | None
    """The replica that computes it for all of them, or None if each does for itself."""


def distribute(plan: Plan) -> Plan:
    """Splits each of the planner's passes into this rank's own work and an exchange."""
    phases = list[Phase]()
    for phase in plan.phases:
        if not isinstance(phase, Pass):
            phases.append(phase)
            continue
        fusions = list(map(_divided, phase.fusions))
        if local := tuple(_without_foreign_matrices(fusion) for fusion in fusions if not fusion.travels):
            phases.append(Pass(local))
        if exchanged := tuple(fusion for fusion in fusions if fusion.travels):
            phases.append(Exchange(exchanged))
    groups = covering(leaf.layout.group for leaf in plan.leaves if leaf.layout)
    return replace(plan, phases=tuple(phases), groups=groups)


def layout_of(fusion: Fusion) -> Layout:
    assert fusion.leaf.layout
    return fusion.leaf.layout


def _divided(fusion: Fusion) -> Fusion:
    """With the blocks that this rank alone holds, in its shard's rows, apart from those that are exchanged."""
    if not (fusion.matrix and (layout := fusion.leaf.layout)):
        return fusion
    local, exchanged = [], []
    for block in fusion.matrix.global_blocks:
        mine = []
        for part in block.split():
            held = layout.held_in(part.start, part.stop)
            if layout.replicas > 1 or np.count_nonzero(held) > 1:
                exchanged.append(part)
            elif held[layout.shard_group.me]:
                mine.append(part)
        if mine:
            start, stop = layout.local_rows(mine[0].start, mine[-1].stop)
            local.append(replace(block, start=start, stop=stop, count=len(mine) * mine[0].count, parts=len(mine)))
    return replace(fusion, matrix=replace(fusion.matrix, blocks=tuple(local), travelling=tuple(exchanged)))


def _without_foreign_matrices(fusion: Fusion) -> Fusion:
    """A leaf whose matrices all lie on other ranks is only elementwise here."""
    if fusion.matrix and not fusion.matrix.blocks:
        return replace(fusion, before=fusion.before + fusion.after, matrix=None, after=())
    return fusion


def assign(blocks: Sequence[tuple[Fusion, Block]], shared: bool) -> list[Assignment]:
    """The costliest block goes first, to the least busy rank: of all replicas if they are `shared`, or else of each.

    The leaves must be cut along the same dimensions of one mesh.
    """
    if not blocks:
        return []
    layout = layout_of(blocks[0][0])
    replicas = layout.replicas if shared else 1
    load = np.zeros(layout.shards * replicas)  # replicas vary fastest, so that they get even parts of an all-gather
    even = sum(flops(block) for _, block in blocks) / len(load) * (1 + 1e-9)
    assignments = []
    for fusion, block in sorted(blocks, key=lambda pair: -flops(pair[1])):
        held = layout_of(fusion).held_in(block.start, block.stop)
        holders = held.repeat(replicas).nonzero()[0]
        chosen = holders[load[holders].argmin()]  # its own shard then makes no trip
        if load[chosen] + flops(block) > even and load[chosen] > load.min():
            chosen = load.argmin()
        load[chosen] += flops(block)
        owner, replica = divmod(int(chosen), replicas)
        assignments.append(Assignment(fusion, block, held, owner, replica if shared else None))
    return assignments
