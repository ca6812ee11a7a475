"""An exchange as rounds of two all-to-alls, worked out from metadata alone, and only for this rank.

A round has four buffers: `sent` goes to the owners' `received`, and their `replied` comes back as `returned`.
Only the owner's replica sends and is replied to. Replicas then share `returned`, which lies alike on all of them.
Sizes and offsets count elements of the wire's dtype. An offset points at the values, past any header.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..plan.layout import Layout, RankGroup
from ..plan.matrices import Block
from ..plan.plan import Fusion
from ..polar import Schedule
from ..settings import current_workspace_limit
from .owners import Exchange, Job

ALIGNMENT = 8
HEADER = 8
"""The elements before a piece that is sent in 16 bits. They start with a float32: true value = fp16 × that scale."""

# Even if one round would fit, several let the products of one hide the collectives of the next.
_ROUNDS_TO_OVERLAP = 3
_BYTES_WORTH_A_ROUND = 32 << 20
# While a round is computed, it holds two buffers, and so do the rounds before and after it.
_BUFFERS_AT_ONCE = 6


class Piece(NamedTuple):
    """This rank's part of a block: `local.flatten()[start : start + numel]`, at `offset` in a buffer."""

    leaf: int
    start: int
    numel: int
    offset: int


class Box(NamedTuple):
    """One rank's part of a block, which has the shape of `leaf[block.start : block.stop]`, at `offset` in a buffer."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    offset: int


class Owned(NamedTuple):
    leaf: int
    block: Block
    received: tuple[Box, ...]
    replied: tuple[Box, ...]
    """The same boxes, which tile the block, at their offsets in the reply."""


class Splits(NamedTuple):
    """Each buffer's elements for each rank."""

    sent: list[int]
    received: list[int]
    replied: list[int]
    returned: list[int]


@dataclass(frozen=True, eq=False)
class Round:
    group: RankGroup
    dtype: torch.dtype
    device: torch.device
    sent: tuple[Piece, ...]
    owned: tuple[Owned, ...]
    returned: tuple[Piece, ...]
    splits: Splits
    window: slice
    """The part of `returned` that this rank's replica owns, which is what the all-to-all fills."""
    size: int
    """Of the whole of `returned`."""
    copies: tuple[RankGroup, ...]
    """The other replicas' parts come by a sum over each of these, in which all ranks but one add zeros."""
    completes: tuple[int, ...]
    """The leaves that have no block in a later round, whether or not this rank holds any of them."""

    @property
    def scaled(self) -> bool:
        """Whether sent pieces have headers. Replies never do."""
        return self.dtype == torch.float16


def wire_is_16_bits(device: torch.device) -> bool:
    return device.type == "cuda"


def wire_dtype(fusion: Fusion) -> torch.dtype:
    """The same on every backend, so that ranks agree. Matrices that share a piece would have to share its scale."""
    assert fusion.matrix
    narrow = isinstance(fusion.matrix.stage.identity, Schedule) and fusion.matrix.travelling[0].count == 1
    narrow = narrow and fusion.leaf.dtype != torch.float64 and wire_is_16_bits(fusion.leaf.device)
    return torch.float16 if narrow else fusion.leaf.work_dtype


def rounds_of(exchange: Exchange) -> tuple[Round, ...]:
    limit = current_workspace_limit()
    return exchange.rounds.get(limit, lambda: _plan_rounds(exchange, limit))  # type: ignore[no-any-return]


def _plan_rounds(exchange: Exchange, limit: int) -> tuple[Round, ...]:
    wires: dict[tuple[RankGroup, torch.dtype, torch.device, object], list[Job]] = {}
    wire_of = {
        fusion.leaf.index: wires.setdefault(
            (_layout(fusion).group, wire_dtype(fusion), fusion.leaf.device, _layout(fusion).copying), []
        )
        for fusion in exchange.fusions
    }
    for job in exchange.jobs:
        wire_of[job.fusion.leaf.index].append(job)
    rounds = []
    for (group, dtype, device, _), jobs in wires.items():
        buckets = list(_buckets(jobs, len(group), dtype.itemsize, limit))
        last = {job.fusion.leaf.index: i for i, bucket in enumerate(buckets) for job in bucket}
        for i, bucket in enumerate(buckets):
            completes = tuple(leaf for leaf, final in last.items() if final == i)
            rounds.append(_round(bucket, group, dtype, device, completes))
    return tuple(rounds)


def _buckets(jobs: Sequence[Job], ranks: int, itemsize: int, limit: int) -> Iterator[list[Job]]:
    """The buffers in flight take half the limit."""
    extents = [np.where(job.held, job.held + HEADER + ALIGNMENT, 0) * itemsize for job in jobs]
    needs = [extent.sum() // _layout(job.fusion).replicas for job, extent in zip(jobs, extents, strict=True)]
    busiest, most = np.bincount([job.owner for job in jobs], needs).max(), limit // (2 * _BUFFERS_AT_ONCE)
    most_owned = min(most, max(busiest / _ROUNDS_TO_OVERLAP, _BYTES_WORTH_A_ROUND))
    bucket: list[Job] = []
    owned, held = np.zeros(ranks), np.zeros(ranks)
    for job, need, pieces in zip(jobs, needs, extents, strict=True):
        full = owned[job.owner] and owned[job.owner] + need > most_owned
        if bucket and (full or (held + pieces).max() > most):
            yield bucket
            bucket, owned, held = [], np.zeros(ranks), np.zeros(ranks)
        bucket.append(job)
        owned[job.owner] += need
        held += pieces
    yield bucket


def _round(
    jobs: list[Job], group: RankGroup, dtype: torch.dtype, device: torch.device, completes: tuple[int, ...]
) -> Round:
    header = HEADER if dtype == torch.float16 else 0
    layout = _layout(jobs[0].fusion)
    ours = layout.replica == layout.replica[group.me]
    held = sorted((job for job in jobs if job.held[group.me]), key=lambda job: (layout.replica[job.owner], job.owner))
    sent, sent_splits = _pieces([job for job in held if ours[job.owner]], group, header)
    returned, by_owner = _pieces(held, group, 0)
    first, returned_splits = int(by_owner[layout.replica < layout.replica[group.me]].sum()), by_owner * ours

    mine = [job for job in jobs if job.owner == group.me]
    sizes = np.array([job.held for job in mine], dtype=np.int64).reshape(len(mine), len(group)) * ours
    received, received_splits = _boxes(mine, sizes, header)
    replied, replied_splits = _boxes(mine, sizes, 0)
    owned = tuple(Owned(job.fusion.leaf.index, job.block, received[i], replied[i]) for i, job in enumerate(mine))
    splits = Splits(sent_splits.tolist(), received_splits, replied_splits, returned_splits.tolist())
    window, size = slice(first, first + sum(splits.returned)), int(by_owner.sum())
    return Round(
        group, dtype, device, sent, owned, returned, splits, window, size, layout.copies if size else (), completes
    )


def _pieces(jobs: list[Job], group: RankGroup, header: int) -> tuple[tuple[Piece, ...], np.ndarray]:
    """A buffer of this rank's pieces, in the jobs' order, and how much of it each owner has."""
    pieces, splits, offset = [], np.zeros(len(group), dtype=np.int64), 0
    for job in jobs:
        leaf, numel = job.fusion.leaf, int(job.held[group.me])
        start, stop = leaf.local_rows(job.block.start, job.block.stop)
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
            array[row > 0].tolist() for array in _layout(job.fusion).boxes_in(job.block.start, job.block.stop)
        )
        boxes.append(tuple(map(Box, map(tuple, corners), map(tuple, shapes), places[row > 0].tolist())))
    return boxes, extents.sum(0).tolist()


def _layout(fusion: Fusion) -> Layout:
    assert fusion.leaf.layout
    return fusion.leaf.layout
