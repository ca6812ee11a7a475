"""Gives each matrix of a sharded leaf one owner: the rank that computes on it for the whole mesh."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..cache import LruCache
from ..plan.layout import Layout, RankGroup
from ..plan.matrices import Block
from ..plan.plan import Fusion, Pass, Phase, Plan
from .group import covering


@dataclass(frozen=True, eq=False)
class Job:
    """A travelling block and the rank that computes on it."""

    fusion: Fusion
    block: Block
    owner: int
    """A place in the group of the leaf's layout."""
    held: np.ndarray
    """How many of the block's elements each of that group holds."""


@dataclass(frozen=True, eq=False)
class Exchange(Pass):
    """Runs on distinct leaves whose matrices travel. Every rank has the same jobs in the same order."""

    jobs: tuple[Job, ...]
    rounds: LruCache[Any] = field(default_factory=lambda: LruCache(4))
    """By workspace limit."""


def distribute(plan: Plan) -> Plan:
    """Splits each of the planner's passes into this rank's own work and an exchange."""
    census, phases = Census(), list[Phase]()
    flops: dict[RankGroup, np.ndarray] = {}
    for phase in plan.phases:
        if not isinstance(phase, Pass):
            phases.append(phase)
            continue
        fusions = [_divided(census, fusion) for fusion in phase.fusions]
        if local := tuple(_without_foreign_matrices(fusion) for fusion in fusions if not fusion.travels):
            phases.append(Pass(local))
        jobs, loads = census.assign(fusions)
        if jobs:
            phases.append(Exchange(tuple(fusion for fusion in fusions if fusion.travels), tuple(jobs)))
        flops |= {group: flops.get(group, 0) + load for group, load in loads.items()}
    groups = covering(leaf.layout.group for leaf in plan.leaves if leaf.layout)
    return replace(plan, phases=tuple(phases), groups=groups, flops=flops)


def _divided(census: "Census", fusion: Fusion) -> Fusion:
    if not (fusion.matrix and fusion.leaf.layout):
        return fusion
    blocks, travelling = census.divide(fusion.leaf.layout, fusion.matrix.global_blocks)
    return replace(fusion, matrix=replace(fusion.matrix, blocks=blocks, travelling=travelling))


def _without_foreign_matrices(fusion: Fusion) -> Fusion:
    """A run whose matrices all lie on other ranks is only elementwise here."""
    if fusion.matrix and not fusion.matrix.blocks:
        return replace(fusion, before=fusion.before + fusion.after, matrix=None, after=())
    return fusion


def cost(block: Block) -> float:
    """The FLOPs of a Halley step and a quintic. Those of other schedules are nearly in proportion."""
    short, long = sorted((block.rows, block.cols))
    return block.count * short**2 * (3 * long + 5.3 * short)


class Census:
    """Who holds how much of each block. Layers repeat, so it works each case out once."""

    def __init__(self) -> None:
        self._found: dict[tuple[Layout, Block], list[tuple[Block, np.ndarray, np.ndarray]]] = {}

    def of(self, layout: Layout, block: Block) -> list[tuple[Block, np.ndarray, np.ndarray]]:
        """The block's smallest parts, each with every rank's number of its elements, and the ranks that hold any."""
        if (layout, block) not in self._found:
            sizes = {part: layout.boxes_in(part.start, part.stop)[1].prod(1) for part in block.split()}
            self._found[layout, block] = [(part, held, held.nonzero()[0]) for part, held in sizes.items()]
        return self._found[layout, block]

    def divide(self, layout: Layout | None, blocks: Sequence[Block]) -> tuple[tuple[Block, ...], tuple[Block, ...]]:
        """The blocks that this rank alone holds, in its shard's rows, and the blocks that travel."""
        if layout is None:
            return tuple(blocks), ()
        local, travelling = [], []
        for block in blocks:
            parts = self.of(layout, block)
            travelling += [part for part, _, holders in parts if len(holders) > 1]
            mine = [part for part, held, holders in parts if len(holders) == 1 and held[layout.group.me]]
            if mine:
                start, stop = layout.local_rows(mine[0].start, mine[-1].stop)
                local.append(replace(block, start=start, stop=stop, count=len(mine) * mine[0].count, parts=len(mine)))
        return tuple(local), tuple(travelling)

    def assign(self, fusions: Sequence[Fusion]) -> tuple[list[Job], dict[RankGroup, np.ndarray]]:
        """An owner for each travelling block, and each rank's FLOPs. The costliest go first, to the least busy."""
        loads: dict[RankGroup, np.ndarray] = {}
        waiting: dict[RankGroup, list[tuple[Fusion, Block, np.ndarray, np.ndarray]]] = {}
        for fusion in fusions:
            if fusion.matrix and (layout := fusion.leaf.layout):
                load = loads.setdefault(layout.group, np.zeros(len(layout.group)))
                queue = waiting.setdefault(layout.group, [])
                for block in fusion.matrix.global_blocks:
                    for part, held, holders in self.of(layout, block):
                        if len(holders) == 1:
                            load[holders[0]] += cost(part)
                        else:
                            queue.append((fusion, part, held, holders))
        jobs = []
        for group, queue in waiting.items():
            load = loads[group]
            even = (load.sum() + sum(cost(entry[1]) for entry in queue)) / len(group)
            for fusion, block, held, holders in sorted(queue, key=lambda entry: -cost(entry[1])):
                # A rank that holds a piece saves that piece both trips.
                owner = holders[load[holders].argmin()]
                if load[owner] + cost(block) > even and load[owner] > load.min():
                    owner = load.argmin()
                load[owner] += cost(block)
                jobs.append(Job(fusion, block, int(owner), held))
        return jobs, loads
