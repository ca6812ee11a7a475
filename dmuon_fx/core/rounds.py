"""An exchange as rounds of two all-to-alls, worked out from metadata alone, and only for this rank.

A round has four buffers: `sent` goes to the owners' `received`, and their `replied` comes back as `returned`.
Sizes and offsets count elements of the wire's dtype. An offset points at the values, past any header.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..kernels.schedules import Schedule
from ..sharding.layout import Layout
from ..sharding.team import Team
from .matrices import Slab
from .plan import Exchange, Job, Run
from .settings import current_workspace_limit

ALIGNMENT = 8
HEADER = 8
"""The elements before a piece that is sent in 16 bits. They start with a float32: true value = fp16 × that scale."""

# Even if one round would fit, several let the products of one hide the collectives of the next.
_ROUNDS_TO_OVERLAP = 3
_BYTES_WORTH_A_ROUND = 64 << 20


class Piece(NamedTuple):
    """This rank's part of a slab: `local.flatten()[start : start + numel]`, at `offset` in a buffer."""

    leaf: int
    start: int
    numel: int
    offset: int


class Box(NamedTuple):
    """One rank's part of a slab, which has the shape of `leaf[slab.start : slab.stop]`, at `offset` in a buffer."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    offset: int


class Owned(NamedTuple):
    leaf: int
    slab: Slab
    received: tuple[Box, ...]
    """They tile the slab once."""
    replied: tuple[Box, ...]
    """They tile it once for each replica."""


class Splits(NamedTuple):
    """Each buffer's elements for each rank."""

    sent: list[int]
    received: list[int]
    replied: list[int]
    returned: list[int]


@dataclass(frozen=True, eq=False)
class Round:
    team: Team
    dtype: torch.dtype
    device: torch.device
    sent: tuple[Piece, ...]
    owned: tuple[Owned, ...]
    returned: tuple[Piece, ...]
    splits: Splits
    completes: tuple[int, ...]
    """The leaves that have no slab in a later round, whether or not this rank holds any of them."""

    @property
    def scaled(self) -> bool:
        """Whether sent pieces have headers. Replies never do."""
        return self.dtype == torch.float16


def wire_is_16_bits(device: torch.device) -> bool:
    return device.type == "cuda"


def wire_dtype(run: Run) -> torch.dtype:
    """The same on every backend, so that ranks agree. Matrices that share a piece would have to share its scale."""
    assert run.matrix
    narrow = isinstance(run.matrix.stage.identity, Schedule) and run.matrix.travelling[0].count == 1
    narrow = narrow and run.leaf.dtype != torch.float64 and wire_is_16_bits(run.leaf.device)
    return torch.float16 if narrow else run.leaf.work_dtype


def rounds_of(exchange: Exchange) -> tuple[Round, ...]:
    limit = current_workspace_limit()
    return exchange.rounds.get(limit, lambda: _plan_rounds(exchange, limit))  # type: ignore[no-any-return]


def _plan_rounds(exchange: Exchange, limit: int) -> tuple[Round, ...]:
    wires: dict[tuple[Team, torch.dtype, torch.device], list[Job]] = {}
    wire_of = {
        run.leaf.index: wires.setdefault((_layout(run).team, wire_dtype(run), run.leaf.device), [])
        for run in exchange.runs
    }
    for job in exchange.jobs:
        wire_of[job.run.leaf.index].append(job)
    rounds = []
    for (team, dtype, device), jobs in wires.items():
        buckets = list(_buckets(jobs, len(team), dtype.itemsize, limit))
        last = {job.run.leaf.index: i for i, bucket in enumerate(buckets) for job in bucket}
        for i, bucket in enumerate(buckets):
            completes = tuple(leaf for leaf, final in last.items() if final == i)
            rounds.append(_round(bucket, team, dtype, device, completes))
    return tuple(rounds)


def _buckets(jobs: Sequence[Job], ranks: int, itemsize: int, limit: int) -> Iterator[list[Job]]:
    """Two rounds are in flight, in half the limit: an eighth each for a rank's pieces and for the slabs it owns."""
    needs = [_owner_elements(job) * itemsize for job in jobs]
    busiest = np.bincount([job.owner for job in jobs], needs).max()
    most_owned = min(limit // 8, max(busiest / _ROUNDS_TO_OVERLAP, _BYTES_WORTH_A_ROUND))
    bucket: list[Job] = []
    owned, held = np.zeros(ranks), np.zeros(ranks)
    for job, need in zip(jobs, needs, strict=True):
        pieces = job.held * (2 * itemsize)
        full = owned[job.owner] and owned[job.owner] + need > most_owned
        if bucket and (full or (held + pieces).max() > limit // 8):
            yield bucket
            bucket, owned, held = [], np.zeros(ranks), np.zeros(ranks)
        bucket.append(job)
        owned[job.owner] += need
        held += pieces
    yield bucket


def _owner_elements(job: Job) -> int:
    return job.slab.count * job.slab.rows * job.slab.cols * (1 + _layout(job.run).replicas)


def _round(jobs: list[Job], team: Team, dtype: torch.dtype, device: torch.device, completes: tuple[int, ...]) -> Round:
    header = HEADER if dtype == torch.float16 else 0
    held = [job for job in jobs if job.held[team.me]]
    # Of all replicas, the owner's own sends, so that pieces stay within its shard group.
    giving = [job for job in held if _layout(job.run).replica[team.me] == _layout(job.run).replica[job.owner]]
    sent, sent_splits = _pieces(giving, team, header)
    returned, returned_splits = _pieces(held, team, 0)

    mine = [job for job in jobs if job.owner == team.me]
    replies = np.array([job.held for job in mine], dtype=np.int64).reshape(len(mine), len(team))
    receipts = replies.copy()
    for sizes, job in zip(receipts, mine, strict=True):
        sizes *= _layout(job.run).replica == _layout(job.run).replica[team.me]
    received, received_splits = _boxes(mine, receipts, header)
    replied, replied_splits = _boxes(mine, replies, 0)
    owned = tuple(Owned(job.run.leaf.index, job.slab, received[i], replied[i]) for i, job in enumerate(mine))
    splits = Splits(sent_splits, received_splits, replied_splits, returned_splits)
    return Round(team, dtype, device, sent, owned, returned, splits, completes)


def _pieces(jobs: list[Job], team: Team, header: int) -> tuple[tuple[Piece, ...], list[int]]:
    """A buffer of this rank's pieces: by owner, then in the jobs' order."""
    pieces, splits, offset = [], [0] * len(team), 0
    for job in sorted(jobs, key=lambda job: job.owner):
        leaf, numel = job.run.leaf, int(job.held[team.me])
        start, stop = leaf.local_rows(job.slab.start, job.slab.stop)
        pieces.append(Piece(leaf.index, start * (numel // (stop - start)), numel, offset + header))
        extent = header + numel + -numel % ALIGNMENT
        splits[job.owner] += extent
        offset += extent
    return tuple(pieces), splits


def _boxes(jobs: list[Job], sizes: np.ndarray, header: int) -> tuple[list[tuple[Box, ...]], list[int]]:
    """An owner's buffer of pieces of these `[jobs, ranks]` sizes: by rank, then in the jobs' order."""
    extents = np.where(sizes, header + sizes + -sizes % ALIGNMENT, 0)
    offsets = extents.T.cumsum().reshape(extents.T.shape).T - extents + header
    boxes = []
    for job, row, places in zip(jobs, sizes, offsets, strict=True):
        corners, shapes = (
            array[row > 0].tolist() for array in _layout(job.run).boxes_in(job.slab.start, job.slab.stop)
        )
        boxes.append(tuple(map(Box, map(tuple, corners), map(tuple, shapes), places[row > 0].tolist())))
    return boxes, extents.sum(0).tolist()


def _layout(run: Run) -> Layout:
    assert run.leaf.layout
    return run.leaf.layout
