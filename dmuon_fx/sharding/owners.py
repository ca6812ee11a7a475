"""Which matrices must be exchanged, and the owner of each: the rank that computes on it for the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..cache import LruCache
from ..plan.layout import Layout
from ..plan.matrices import Block
from ..plan.plan import Fusion, Pass, Phase, Plan
from .costs import owners_cost
from .group import covering
from .state import Owners


@dataclass(frozen=True, eq=False)
class Exchange(Pass):
    """A pass over leaves with matrices that several ranks hold. It has the same leaves on each of those ranks."""

    rounds: LruCache[Any] = field(default_factory=lambda: LruCache(4))
    """By the settings that they were planned for."""


@dataclass(frozen=True, eq=False)
class Alongside(Pass):
    """Elementwise work that runs in the middle of the exchange that follows it, while the first rounds are away."""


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
        if not isinstance(phase, Pass) or not any(fusion.leaf.layout for fusion in phase.fusions):
            phases.append(phase)
            continue
        fusions = list(map(_divided, phase.fusions))
        exchanged = tuple(x for x in fusions if x.is_exchanged)
        # Rounding depends on the batch, so a matrix that every rank computes is not batched with one rank's own.
        copies = tuple(x for x in fusions if x.matrix and not x.leaf.distributed and not x.is_exchanged)
        own = tuple(x for x in fusions if x.matrix and x.leaf.distributed and not x.is_exchanged)
        flat = tuple(x for x in fusions if not x.matrix)
        parts = [Pass(own), Alongside(flat), Exchange(exchanged)] if exchanged else [Pass(own + flat)]
        phases += [part for part in (Pass(copies), *parts) if part.fusions]
    groups = covering(leaf.layout.group for leaf in plan.leaves if leaf.layout)
    return replace(plan, phases=tuple(phases), groups=groups)


def layout_of(fusion: Fusion) -> Layout:
    assert fusion.leaf.layout
    return fusion.leaf.layout


def _divided(fusion: Fusion) -> Fusion:
    """With all its blocks exchanged or, if each lies whole on one rank, with this rank's in the rows of its shard."""
    if not ((matrix := fusion.matrix) and (layout := fusion.leaf.layout)):
        return fusion
    parts = [block.split() for block in matrix.global_blocks]
    is_cut = any(np.count_nonzero(layout.held_in(x.start, x.stop)) > 1 for own in parts for x in own)
    if is_cut or layout.replicas > 1 or matrix.stage.init:
        return replace(fusion, matrix=replace(matrix, blocks=(), exchanged=tuple(x for own in parts for x in own)))
    local = []
    for own in parts:
        if mine := [x for x in own if layout.held_in(x.start, x.stop)[layout.shard_group.me]]:
            start, stop = layout.local_rows(mine[0].start, mine[-1].stop)
            local.append(replace(mine[0], start=start, stop=stop, count=len(mine) * mine[0].count, parts=len(mine)))
    if not local:  # its matrices all lie on other ranks
        return replace(fusion, before=fusion.uses, matrix=None, after=())
    return replace(fusion, matrix=replace(matrix, blocks=tuple(local)))


def assign_by_state(fusion: Fusion, owners: Owners) -> Iterator[Assignment]:
    """Each block goes to the rank that holds its state, and `Block.first` then counts within that rank's part."""
    assert fusion.matrix
    layout, grid = layout_of(fusion), layout_of(fusion).rank_grid
    ((my_row, my_column),) = np.argwhere(grid == layout.group.ranks[layout.group.me])
    for block in fusion.matrix.exchanged:
        ranks = owners[next(iter(fusion.matrix.slots[block.number].values()))]
        part, first = divmod(block.first, fusion.matrix.global_blocks[block.number].count // len(ranks))
        ((row, column),) = np.argwhere(grid == ranks[part])
        owner = layout.shard_group.ranks.index(grid[my_row, column])
        replica = layout.replica_group.ranks.index(grid[row, my_column])
        yield Assignment(fusion, replace(block, first=first), layout.held_in(block.start, block.stop), owner, replica)


def assign(blocks: Sequence[tuple[Fusion, Block]], shared: bool) -> list[Assignment]:
    """The costliest block goes first, to the least busy rank: of all replicas if they are `shared`, or else of each.

    The leaves must be cut along the same dimensions of one mesh.
    """
    if not blocks:
        return []
    layout = layout_of(blocks[0][0])
    replicas = layout.replicas if shared else 1
    load = np.zeros(layout.shards * replicas)  # replicas vary fastest, so that they get even parts of an all-gather
    even = sum(owners_cost(block) for _, block in blocks) / len(load) * (1 + 1e-9)
    assignments = []
    for fusion, block in sorted(blocks, key=lambda pair: -owners_cost(pair[1])):
        held = layout_of(fusion).held_in(block.start, block.stop)
        holders = held.repeat(replicas).nonzero()[0]
        chosen = holders[load[holders].argmin()]  # its own shard then makes no trip
        if load[chosen] + owners_cost(block) > even and load[chosen] > load.min():
            chosen = load.argmin()
        load[chosen] += owners_cost(block)
        owner, replica = divmod(int(chosen), replicas)
        assignments.append(Assignment(fusion, block, held, owner, replica if shared else None))
    return assignments
