"""Gives each matrix of a sharded leaf one owner: the rank that computes on it for the whole mesh."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...sharding.layout import Layout
from ...sharding.team import Team
from ..matrices import Slab
from ..plan import Job, Run


def cost(slab: Slab) -> float:
    """The FLOPs of a Halley step and a quintic. Those of other schedules are nearly in proportion."""
    short, long = sorted((slab.rows, slab.cols))
    return slab.count * short**2 * (3 * long + 5.3 * short)


class Census:
    """Who holds how much of each slab. Layers repeat, so it works each case out once."""

    def __init__(self) -> None:
        self._found: dict[tuple[Layout, Slab], list[tuple[Slab, np.ndarray, np.ndarray]]] = {}

    def of(self, layout: Layout, slab: Slab) -> list[tuple[Slab, np.ndarray, np.ndarray]]:
        """The slab's smallest parts, each with every rank's number of its elements, and the ranks that hold any."""
        if (layout, slab) not in self._found:
            sizes = {part: layout.boxes_in(part.start, part.stop)[1].prod(1) for part in slab.split()}
            self._found[layout, slab] = [(part, held, held.nonzero()[0]) for part, held in sizes.items()]
        return self._found[layout, slab]

    def divide(self, layout: Layout | None, slabs: Sequence[Slab]) -> tuple[tuple[Slab, ...], tuple[Slab, ...]]:
        """The slabs that this rank alone holds, in its shard's rows, and the slabs that travel."""
        if layout is None:
            return tuple(slabs), ()
        local, travelling = [], []
        for slab in slabs:
            parts = self.of(layout, slab)
            travelling += [part for part, _, holders in parts if len(holders) > 1]
            mine = [part for part, held, holders in parts if len(holders) == 1 and held[layout.team.me]]
            if mine:
                start, stop = layout.local_rows(mine[0].start, mine[-1].stop)
                local.append(replace(slab, start=start, stop=stop, count=len(mine) * mine[0].count, parts=len(mine)))
        return tuple(local), tuple(travelling)

    def assign(self, runs: Sequence[Run]) -> tuple[list[Job], dict[Team, np.ndarray]]:
        """An owner for each travelling slab, and each rank's FLOPs. The costliest go first, to the least busy."""
        loads: dict[Team, np.ndarray] = {}
        waiting: dict[Team, list[tuple[Run, Slab, np.ndarray, np.ndarray]]] = {}
        for run in runs:
            if run.matrix and (layout := run.leaf.layout):
                load = loads.setdefault(layout.team, np.zeros(len(layout.team)))
                queue = waiting.setdefault(layout.team, [])
                for slab in run.matrix.global_slabs:
                    for part, held, holders in self.of(layout, slab):
                        if len(holders) == 1:
                            load[holders[0]] += cost(part)
                        else:
                            queue.append((run, part, held, holders))
        jobs = []
        for team, queue in waiting.items():
            load = loads[team]
            even = (load.sum() + sum(cost(entry[1]) for entry in queue)) / len(team)
            for run, slab, held, holders in sorted(queue, key=lambda entry: -cost(entry[1])):
                # A rank that holds a piece saves that piece both trips.
                owner = holders[load[holders].argmin()]
                if load[owner] + cost(slab) > even and load[owner] > load.min():
                    owner = load.argmin()
                load[owner] += cost(slab)
                jobs.append(Job(run, slab, int(owner), held))
        return jobs, loads
