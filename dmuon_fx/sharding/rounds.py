"""Cuts an exchange into rounds that fit the workspace, in an order that keeps both the link and the products busy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..plan.plan import Fusion
from ..polar import Schedule
from ..settings import current_workspace_limit
from .buffers import HEADER, Box, Owned, Round, extents, make_round  # noqa: F401
from .costs import Link, current_link, numel, worth_sharing
from .owners import Assignment, Exchange, assign, layout_of

# One round is packed and one unpacked while a third is computed. Owner buffers are busy for a shorter time.
SHARD_BUFFERS, OWNER_BUFFERS, RELAY_BUFFERS = 3, 2, 2
BUFFER_SHARE = 0.65
"""Of the workspace limit. The products get the rest."""

# Even if one round would fit, several let the products of one hide the collectives of the next.
_ROUNDS_TO_OVERLAP = 2
_BYTES_WORTH_A_ROUND = 32 << 20
# The first round's send and the last one's reply have no products to hide behind, so those rounds are shorter.
_END_ROUND = 0.5


class Batch(NamedTuple):
    """A round's work, as all ranks see it."""

    dtype: torch.dtype
    assignments: list[Assignment]


def wire_is_16_bits(device: torch.device) -> bool:
    return device.type == "cuda"


def wire_dtype(fusion: Fusion) -> torch.dtype:
    """The same on every backend, so that ranks agree. Matrices that share a shard would have to share its scale."""
    assert fusion.matrix
    narrow = isinstance(fusion.matrix.stage.identity, Schedule) and fusion.matrix.travelling[0].count == 1
    narrow = narrow and fusion.leaf.dtype != torch.float64 and wire_is_16_bits(fusion.leaf.device)
    return torch.float16 if narrow else fusion.leaf.work_dtype


def rounds_of(exchange: Exchange, reproducible: bool = True) -> tuple[Round, ...]:
    """Replicas recompute a matrix only if they are `reproducible`: known to get the same bits from the same work."""
    limit, link = current_workspace_limit(), current_link() if reproducible else None

    def plan() -> tuple[Round, ...]:
        batches = batches_of(exchange, limit, link)
        last = {x.fusion.leaf.index: i for i, batch in enumerate(batches) for x in batch.assignments}
        completes: list[list[int]] = [[] for _ in batches]
        for leaf, i in last.items():
            completes[i].append(leaf)
        return tuple(make_round(x.assignments, x.dtype, tuple(own)) for x, own in zip(batches, completes, strict=True))

    key = limit, link, wire_is_16_bits(exchange.fusions[0].leaf.device)
    return exchange.rounds.get(key, plan)  # type: ignore[no-any-return]


def batches_of(exchange: Exchange, limit: int, link: Link | None) -> list[Batch]:
    """Without a link, replicas share every matrix."""
    alike: dict[tuple[object, ...], list[Fusion]] = defaultdict(list)
    for fusion in exchange.fusions:
        layout = layout_of(fusion)
        alike[fusion.leaf.device, wire_dtype(fusion), layout.mesh_shape, layout.mesh_ranks, layout.cut_axes].append(
            fusion
        )
    relays = not all(layout_of(fusion).shards_meet_directly for fusion in exchange.fusions)
    most = int(limit * BUFFER_SHARE) // (SHARD_BUFFERS + OWNER_BUFFERS + RELAY_BUFFERS * relays)
    return [batch for fusions in alike.values() for batch in _batches(fusions, most, link)]


def _batches(fusions: Sequence[Fusion], most: int, link: Link | None) -> list[Batch]:
    """For leaves that use the same groups and dtype. No buffer passes `most` bytes, unless one matrix alone does."""
    layout, dtype, device = layout_of(fusions[0]), wire_dtype(fusions[0]), fusions[0].leaf.device
    blocks = [(fusion, block) for fusion in fusions if fusion.matrix for block in fusion.matrix.travelling]
    shared = np.full(len(blocks), layout.replicas > 1)
    if layout.replicas > 1 and link:
        shared = worth_sharing([block for _, block in blocks], layout, link, dtype.itemsize, most, device)
        # A user's function may be random.
        shared |= [not (x.matrix and isinstance(x.matrix.stage.identity, Schedule)) for x, _ in blocks]
    gathered, recomputed = (
        _cut(assign([pair for pair, own in zip(blocks, shared, strict=True) if own == kind], kind), dtype, most)
        for kind in (True, False)
    )
    # Rounds that load the link alternate with those that load the products, and the last has nothing to gather.
    times = [i / len(gathered) for i in range(len(gathered))]
    times += [(i + 1) / len(recomputed) - 1e-9 for i in range(len(recomputed))]
    rounds = gathered + recomputed
    return [Batch(dtype, rounds[i]) for i in np.argsort(times)]


def _cut(assignments: Sequence[Assignment], dtype: torch.dtype, most: int) -> list[list[Assignment]]:
    """Cuts each owner's queue at the same numbers of bytes, so that owners are equally busy in each round."""
    if not assignments:
        return []
    queued: dict[tuple[int, int | None], int] = defaultdict(int)
    starts = []
    for assignment in assignments:
        starts.append(queued[place := (assignment.owner, assignment.replica)])
        queued[place] += numel(assignment.block) * dtype.itemsize
    busiest, replicas = max(queued.values()), len({replica for _, replica in queued})
    # An owner's last matrix of a round may start just before the cut, and a shard buffer has a window for each replica.
    largest = max(numel(x.block) for x in assignments) * dtype.itemsize
    size = min(most // replicas, max(busiest / _ROUNDS_TO_OVERLAP, _BYTES_WORTH_A_ROUND))
    size = max(size // largest, 1) * largest if size > largest else size
    rounds: dict[int, list[Assignment]] = defaultdict(list)
    for assignment, start in zip(assignments, starts, strict=True):
        rounds[int(start / max(size, 1) + 1 - _END_ROUND)].append(assignment)
    return [part for _, whole in sorted(rounds.items()) for part in _fitted(whole, dtype, most)]


def _fitted(assignments: list[Assignment], dtype: torch.dtype, most: int) -> Iterator[list[Assignment]]:
    """The assignments in order, cut wherever some rank's buffer would pass `most` bytes."""
    batch: list[Assignment] = []
    owned: dict[tuple[int, int | None], int] = defaultdict(int)
    held = np.zeros_like(assignments[0].held)
    for assignment in assignments:
        sizes, place = extents(assignment.held, dtype) * dtype.itemsize, (assignment.owner, assignment.replica)
        overfull = owned[place] and owned[place] + sizes.sum() > most
        if batch and (overfull or (held + sizes).max() > most):
            yield batch
            batch, owned, held = [], defaultdict(int), np.zeros_like(held)
        batch.append(assignment)
        owned[place] += sizes.sum()
        held += sizes
    yield batch
