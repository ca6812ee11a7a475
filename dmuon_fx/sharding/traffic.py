"""What a sharded step costs, in figures and in words."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..plan.layout import RankGroup
from ..plan.plan import Measure, Plan, RowMeasure, RowTable
from .owners import Exchange
from .rounds import rounds_of


@dataclass(frozen=True)
class Traffic:
    flops: Mapping[RankGroup, np.ndarray]
    """For each rank, on the matrices that it owns or holds alone."""
    all_reduces: int
    """Without those that `Partial` gradients need."""
    all_to_alls: int
    bytes_sent: int
    """By this rank to the others, in all-to-alls."""
    bytes_shared: int
    """The size of the all-reduces that take results to other replicas."""


def traffic(plan: Plan) -> Traffic:
    rounds = [round for phase in plan.phases if isinstance(phase, Exchange) for round in rounds_of(phase)]
    sums = 1 + sum(isinstance(phase, Measure) and not phase.raw for phase in plan.phases)
    sums += sum(isinstance(phase, RowTable) for phase in plan.phases)
    row_sums = sum(len(phase.sums) for phase in plan.phases if isinstance(phase, RowMeasure))
    sent = sum(
        (sum(splits) - splits[round.group.me]) * round.dtype.itemsize
        for round in rounds
        for splits in (round.splits.sent, round.splits.replied)
    )
    shared = [round.size * round.dtype.itemsize for round in rounds for _ in round.copies]
    return Traffic(plan.flops, sums * len(plan.groups) + row_sums + len(shared), 2 * len(rounds), sent, sum(shared))


def explain_sharding(plan: Plan) -> list[str]:
    """Lines on owners, balance, collectives and bytes; none if no other rank takes part."""
    if not plan.groups:
        return []
    jobs = [job for phase in plan.phases if isinstance(phase, Exchange) for job in phase.jobs]
    owners = defaultdict(set)
    for job in jobs:
        owners[job.fusion.leaf.index].add(job.owner)
    lines = ["owners:"]
    for leaf in {fusion.leaf.index: fusion.leaf for fusion in plan.fusions if fusion.leaf.layout}.values():
        assert leaf.layout
        if ranks := sorted(leaf.layout.group.ranks[owner] for owner in owners[leaf.index]):
            who = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
            lines.append(f"  {leaf.path}: {who} (shards: {leaf.layout.shards}, replicas: {leaf.layout.replicas})")
    if len(lines) == 1:
        lines = ["owners: no matrix travels"]
    found = traffic(plan)
    for group, flops in found.flops.items():
        lines.append(
            f"balance: the busiest of {len(group)} ranks does {flops.max() / flops.sum():.1%} of the matrix FLOPs, "
            f"{flops.max() / flops.mean():.2f}× an even share"
        )
    lines.append(f"collectives a step: {found.all_reduces} all-reduce, {found.all_to_alls} all-to-all")
    shared = f", and all-reduces {found.bytes_shared:,} with other replicas" if found.bytes_shared else ""
    return [*lines, f"bytes a step: this rank sends {found.bytes_sent:,}{shared}"]
