"""What a sharded step costs, in figures and in words."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..plan.plan import Plan
from ..settings import current_workspace_limit
from .costs import current_link, flops
from .group import gather_steps
from .owners import Assignment, Exchange, layout_of
from .rounds import batches_of, rounds_of
from .state import choose_owners


class Traffic(NamedTuple):
    """This rank's part in moving matrices. Norms and the poll that opens a step add a few small all-reduces."""

    all_to_alls: int
    gathers: int
    """All-gathers, or broadcasts where replicas have very unequal parts."""
    bytes_sent: int
    """To other ranks, in all-to-alls."""
    bytes_gathered: int
    """From other replicas."""


def traffic(plan: Plan) -> Traffic:
    counts: Counter[str] = Counter()
    link, owners = current_link(), choose_owners(plan)
    for round in (round for exchange in _exchanges(plan) for round in rounds_of(exchange, link, owners).all):
        for hop in round.hops:
            both_ways = sum(hop.gives) - hop.gives[hop.me] + sum(hop.gets) - hop.gets[hop.me]
            counts.update(all_to_alls=2, bytes_sent=both_ways * round.dtype.itemsize)
        for _, _, parts, me in gather_steps(round.replica_group, round.windows):
            calls = 1 if len(set(parts)) == 1 else int(np.count_nonzero(parts))
            counts.update(gathers=calls, bytes_gathered=(sum(parts) - parts[me]) * round.dtype.itemsize)
    return Traffic(*(counts[name] for name in Traffic._fields))


def assignments_of(plan: Plan) -> list[Assignment]:
    limit, link, owners = current_workspace_limit(), current_link(), choose_owners(plan)
    batches = (batch for exchange in _exchanges(plan) for batch in batches_of(exchange, limit, link, owners))
    return [assignment for batch in batches for assignment in batch.assignments]


def flops_by_rank(assignments: Sequence[Assignment]) -> Counter[int]:
    """By global rank, over the meshes that hold this one."""
    found: Counter[int] = Counter()
    for assignment in assignments:
        found.update(dict.fromkeys(layout_of(assignment.fusion).mesh_ranks, 0))
        found.update(dict.fromkeys(_owners(assignment), flops(assignment.block)))
    return found


def explain_sharding(plan: Plan) -> list[str]:
    """Lines on owners, balance, collectives and bytes; none if no other rank takes part."""
    if not plan.groups:
        return []
    if not (assignments := assignments_of(plan)):
        return ["owners: no matrix is exchanged"]
    work, found = list(flops_by_rank(assignments).values()), traffic(plan)
    gathered = f", and gathers {found.bytes_gathered:,} from other replicas" if found.bytes_gathered else ""
    return [
        "owners:",
        *_owner_lines(assignments),
        f"balance: the busiest of {len(work)} ranks does {max(work) / sum(work):.1%} of the exchanged matrices' FLOPs, "
        f"{max(work) / np.mean(work):.2f}× an even share",
        f"collectives for matrices: {found.all_to_alls} all-to-all, {found.gathers} all-gather or broadcast",
        f"bytes a step: this rank sends {found.bytes_sent:,}{gathered}",
    ]


def _owner_lines(assignments: Sequence[Assignment]) -> Iterator[str]:
    by_leaf: dict[int, list[Assignment]] = defaultdict(list)
    for assignment in assignments:
        by_leaf[assignment.fusion.leaf.index].append(assignment)
    for _, own in sorted(by_leaf.items()):
        layout, ranks = layout_of(own[0].fusion), sorted({rank for x in own for rank in _owners(x)})
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
        recomputed = ", recomputed in each" * (layout.replicas > 1 and any(x.replica is None for x in own))
        yield f"  {own[0].fusion.leaf.path}: {who} (shards: {layout.shards}, replicas: {layout.replicas}{recomputed})"


def _owners(assignment: Assignment) -> list[int]:
    """Their global ranks."""
    layout = layout_of(assignment.fusion)
    grid = layout.rank_grid
    column = np.argwhere(grid == layout.shard_group.ranks[assignment.owner])[0, 1]
    if assignment.replica is None:
        return grid[:, column].tolist()  # type: ignore[no-any-return]
    row = np.argwhere(grid == layout.replica_group.ranks[assignment.replica])[0, 0]
    return [int(grid[row, column])]


def _exchanges(plan: Plan) -> list[Exchange]:
    return [phase for phase in plan.phases if isinstance(phase, Exchange)]
