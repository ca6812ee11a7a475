"""Cuts an exchange into rounds that fit the workspace, in an order that keeps both the link and the products busy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from ..plan.plan import Fusion
from ..settings import current_workspace_limit
from .buffers import Round, extents, make_round
from .costs import Link, flops, numel, owners_cost, worth_sharing
from .owners import Assignment, Exchange, assign, assign_by_state, layout_of
from .state import Owners

PRODUCT_STREAMS = 2
"""Rounds are computed side by side, so that one's products fill the gaps in another's factorisation."""
# One more round is on its way to or from its owners, and yet another is being packed or unpacked.
OWNER_BUFFERS, SHARD_BUFFERS, RELAY_BUFFERS = PRODUCT_STREAMS + 1, PRODUCT_STREAMS + 2, 2
# Of the workspace limit, at most. The products get the rest.
_BUFFER_SHARE = 0.55
_BUFFER_ALIGNMENT = 256

# Even if one round would fit, several let the products of one hide the collectives of the next.
_ROUNDS_TO_OVERLAP = 2
_BYTES_WORTH_A_ROUND = 32 << 20
# The first round's send has no products to hide behind, so that round is shorter. The last gets the cheap matrices.
_FIRST_ROUND = 0.5
_NEARLY_EVEN = 1.02


@dataclass(frozen=True, eq=False)
class Rounds:
    """An exchange on one rank."""

    all: tuple[Round, ...]
    streams: tuple[int, ...]
    """For each round, which of the `PRODUCT_STREAMS` computes it."""
    buffers: dict[torch.device, list[int]]
    """The bytes of the shard, owner and relay buffers. Rounds take turns at the first two kinds."""
    scratch: int
    """The bytes that the products may take."""


class Batch(NamedTuple):
    """A round's work, as all ranks see it."""

    dtype: torch.dtype
    assignments: list[Assignment]


def wire_is_16_bits(device: torch.device) -> bool:
    return device.type == "cuda"


def wire_dtype(fusion: Fusion) -> torch.dtype:
    """The same on every backend, so that ranks agree. Matrices that share a shard would have to share its scale."""
    assert fusion.matrix
    narrow = bool(fusion.matrix.stage.schedule) and fusion.matrix.exchanged[0].count == 1
    narrow = narrow and fusion.leaf.dtype != torch.float64 and wire_is_16_bits(fusion.leaf.device)
    return torch.float16 if narrow else fusion.leaf.work_dtype


def rounds_of(exchange: Exchange, link: Link | None, owners: Owners) -> Rounds:
    """Without a link, replicas share every matrix."""
    limit = current_workspace_limit()
    key = limit, link, owners, wire_is_16_bits(exchange.fusions[0].leaf.device)
    return exchange.rounds.get(key, lambda: _rounds(batches_of(exchange, limit, link, owners), limit))  # type: ignore[no-any-return]


def _rounds(batches: Sequence[Batch], limit: int) -> Rounds:
    last = {x.fusion.leaf.index: i for i, batch in enumerate(batches) for x in batch.assignments}
    completes: list[list[int]] = [[] for _ in batches]
    for leaf, i in last.items():
        completes[i].append(leaf)
    rounds = tuple(make_round(x.assignments, x.dtype, tuple(own)) for x, own in zip(batches, completes, strict=True))

    streams, loads = [], np.zeros(PRODUCT_STREAMS)
    buffers: dict[torch.device, list[int]] = {}
    for i, round in enumerate(rounds):
        streams.append(int(loads.argmin()))
        loads[streams[-1]] += sum(flops(owned.block) for owned in round.owned)
        needs = {i % SHARD_BUFFERS: sum(round.windows)}
        if round.hops:
            needs[SHARD_BUFFERS + i % OWNER_BUFFERS] = sum(round.hops[-1].gets)
            needs[-1] = needs[-2] = max((sum(hop.gets) for hop in round.hops[:-1]), default=0)
        sizes = buffers.setdefault(round.device, [0] * (SHARD_BUFFERS + OWNER_BUFFERS + RELAY_BUFFERS))
        for place, size in needs.items():
            sizes[place] = max(sizes[place], -(-size * round.dtype.itemsize // _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT)
    # It must not depend on the rank, or replicas could batch their matrices differently and round differently.
    return Rounds(rounds, tuple(streams), buffers, max(1, int(limit * (1 - _BUFFER_SHARE))))


def batches_of(exchange: Exchange, limit: int, link: Link | None, owners: Owners) -> list[Batch]:
    alike: dict[tuple[object, ...], list[Fusion]] = defaultdict(list)
    for fusion in sorted(exchange.fusions, key=lambda fusion: fusion.leaf.device.type):
        layout, has_state = layout_of(fusion), bool(fusion.matrix and any(fusion.matrix.slots))
        groups = layout.mesh_shape, layout.mesh_ranks, layout.cut_axes
        alike[fusion.leaf.device, wire_dtype(fusion), groups, has_state].append(fusion)
    layouts = [layout_of(fusions[0]) for fusions in alike.values()]
    buffers = SHARD_BUFFERS + OWNER_BUFFERS * any(layout.shards > 1 for layout in layouts)
    buffers += RELAY_BUFFERS * (not all(layout.shards_meet_directly for layout in layouts))
    most = int(limit * _BUFFER_SHARE) // buffers
    return [batch for fusions in alike.values() for batch in _batches(fusions, most, link, owners)]


def _batches(fusions: Sequence[Fusion], most: int, link: Link | None, owners: Owners) -> list[Batch]:
    """For leaves that use the same groups and dtype. No buffer passes `most` bytes, unless one matrix alone does."""
    layout, dtype, device = layout_of(fusions[0]), wire_dtype(fusions[0]), fusions[0].leaf.device
    if fusions[0].matrix and any(fusions[0].matrix.slots):
        assignments = [x for fusion in fusions for x in assign_by_state(fusion, owners)]
        return [Batch(dtype, own) for own in _cut(sorted(assignments, key=lambda x: -flops(x.block)), dtype, most)]
    blocks = [(fusion, block) for fusion in fusions if fusion.matrix for block in fusion.matrix.exchanged]
    shared = np.full(len(blocks), layout.replicas > 1)
    if layout.replicas > 1 and link:
        shared = worth_sharing([block for _, block in blocks], layout, link, dtype.itemsize, most, device)
        # A user's function may be random.
        shared |= [not (x.matrix and x.matrix.stage.schedule) for x, _ in blocks]
    gathered = _cut(assign(list(compress(blocks, shared)), shared=True), dtype, most)
    recomputed = _cut(assign(list(compress(blocks, ~shared)), shared=False), dtype, most, leads=not gathered)
    # Rounds that load the link alternate with those that load the products, and the last has nothing to gather.
    times = [i / len(gathered) for i in range(len(gathered))]
    times += [(i + 1) / len(recomputed) - 1e-9 for i in range(len(recomputed))]
    rounds = gathered + recomputed
    return [Batch(dtype, rounds[i]) for i in np.argsort(times)]


def _cut(assignments: list[Assignment], dtype: torch.dtype, most: int, leads: bool = True) -> list[list[Assignment]]:
    """Cuts each owner's queue at the same points, so that owners are equally busy in each round.

    Unless it `leads` the exchange, other rounds hide its collectives, and its own are as few as fit.
    """
    if not assignments:
        return []
    # A block counts as the bytes of the costliest one, in proportion to its cost.
    costliest = max((x.block for x in assignments), key=owners_cost)
    largest = numel(costliest) * dtype.itemsize
    queued: dict[tuple[int, int | None], int] = defaultdict(int)
    starts = []
    for assignment in assignments:
        starts.append(queued[place := (assignment.owner, assignment.replica)])
        queued[place] += round(owners_cost(assignment.block) / owners_cost(costliest) * largest)
    replicas = len({replica for _, replica in queued})
    size = most // replicas  # a shard buffer has a window for each
    if size < largest:
        return list(_fitted(assignments, dtype, most, replicas))
    if leads:
        size = min(size, max(max(queued.values()) // _ROUNDS_TO_OVERLAP, _BYTES_WORTH_A_ROUND, largest))
    size -= size % largest
    first = max(size * _FIRST_ROUND, largest) if leads else size
    rounds: dict[int, list[Assignment]] = defaultdict(list)
    for assignment, start in zip(assignments, starts, strict=True):
        rounds[int((start - first) // size)].append(assignment)
    return [part for _, whole in sorted(rounds.items()) for part in _fitted(whole, dtype, most, replicas)]


def _fitted(assignments: list[Assignment], dtype: torch.dtype, most: int, replicas: int) -> Iterator[list[Assignment]]:
    """The assignments in order, cut before a buffer passes `most` bytes: if possible, where replicas are even."""
    while assignments:
        owned: dict[tuple[int, int | None], int] = defaultdict(int)
        windows: dict[int | None, int] = defaultdict(int)
        held, fits, even = np.zeros_like(assignments[0].held), 0, 0
        for assignment in assignments:
            sizes, place = extents(assignment.held, dtype) * dtype.itemsize, (assignment.owner, assignment.replica)
            if fits and ((owned[place] and owned[place] + sizes.sum() > most) or (held + sizes).max() > most):
                fits = even or fits
                break
            owned[place] += sizes.sum()
            windows[assignment.replica] += sizes.sum()
            held += sizes
            fits += 1
            even = fits if max(windows.values()) * replicas <= _NEARLY_EVEN * sum(windows.values()) else even
        yield assignments[:fits]
        assignments = assignments[fits:]
