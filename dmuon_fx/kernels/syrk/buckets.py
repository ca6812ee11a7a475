"""Shares matrices out into buckets that fit the workspace, and adds each bucket's launches to a program."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ...polar import Schedule
from ..launch import Stream
from ..pointwise.kernel import ARENA, BLOCK, Address, Pointwise
from ..pointwise.normalize import normalize, records_for
from ..program import Program, aligned_size
from .product import Product, Region, Total
from .tiled_polar import TiledPolar, padded_shape

# Two buckets run side by side, so that one's passes and products fill the gaps in the other's factorisation.
_LANES = 2


@dataclass(frozen=True)
class Job:
    """`count` matrices to orthogonalize, from number `first` on.

    Given a row that starts at some matrix, `read(row, number)` returns their values, and `write(row, number, value)`
    disposes of the result.
    """

    schedule: Schedule
    count: int
    shape: tuple[int, int]
    read: Callable[[Pointwise, int], str]
    write: Callable[[Pointwise, int, str], None]
    first: int = 0

    @property
    def padded(self) -> tuple[int, int]:
        return padded_shape(*self.shape)

    @property
    def stack(self) -> tuple[int, int, bool]:
        """Jobs that agree in this lie in one stack."""
        return *self.padded, self.shape[0] > self.shape[1]

    @property
    def weight(self) -> int:
        """About proportional to one matrix's scratch."""
        short, long = sorted(self.padded)
        return short * (long + short)


class Bucket:
    """Jobs with one schedule and short side, in order of stack."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.stacks = [list(alike) for _, alike in groupby(jobs, key=lambda job: job.stack)]
        shapes = [(sum(job.count for job in stack), *stack[0].stack) for stack in self.stacks]
        self.polar = TiledPolar(shapes, jobs[0].schedule)
        self.records = records_for(self.polar.source)
        self.cost = self.polar.side * sum(job.count * job.weight for job in jobs)
        self.regions = self._lifetimes()
        self.size = _place(self.regions)

    def _lifetimes(self) -> dict[Region, tuple[int, int]]:
        polar, end = self.polar, len(self.polar.steps)
        lifetimes = {self.records: (-1, -1), polar.factors: (-1, end), polar.source.planes[0].region: (-1, -1)}
        for time, planes in enumerate([*(step.planes for step in polar.steps), polar.result.planes]):
            for plane in planes:
                lifetimes[plane.region] = (lifetimes.get(plane.region, (time,))[0], time)
        return lifetimes

    def add_to(self, program: Program, offset: int, lane: int, alone: bool) -> None:
        for region in self.regions:
            region.offset += offset
        polar, kernels = self.polar, program.kernels
        packs, unpacks = [], []
        for stack, source, result in zip(self.stacks, polar.source.planes, polar.result.planes, strict=True):
            start = source.start
            for job in stack:
                pack, unpack = (Pointwise.matrices(job.count, job.shape, job.padded) for _ in range(2))
                records = Address(ARENA, self.records.offset + 8 * start // (2 * BLOCK))
                pack.pack(Address(ARENA, source.region.offset + start), records, job.read(pack, job.first))
                job.write(unpack, job.first, unpack.unpack(Address(ARENA, result.region.offset + start)))
                packs.append(pack)
                unpacks.append(unpack)
                start += job.count * source.matrix_bytes
        program.add_pointwise(packs, Stream(lane))
        launches = normalize(polar.source, self.records, kernels.device)
        for step in polar.steps:
            if isinstance(step, Product):
                launches.append(kernels.product(step, alone))
            else:
                launches.append(kernels.total(step) if isinstance(step, Total) else kernels.block_factor(step))
        program.launches += [(Stream(lane, urgent=True), launch) for launch in launches]
        program.add_pointwise(unpacks, Stream(lane))


def add_jobs(program: Program, jobs: Sequence[Job], limit: int) -> int:
    """Returns how many lanes were used. Scratch passes `limit` only if one matrix alone does."""
    kinds: dict[tuple[Schedule, int], list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.stack):
        kinds.setdefault((job.schedule, min(job.padded)), []).append(job)
    for lanes in range(_LANES, 0, -1):
        buckets = [bucket for kind in kinds.values() for bucket in _fill(kind, max(1, limit // lanes), lanes)]
        if all(bucket.size <= limit // lanes for bucket in buckets):
            break
    queues: list[list[Bucket]] = [[] for _ in range(lanes)]
    for bucket in sorted(buckets, key=lambda bucket: -bucket.cost):
        min(queues, key=lambda queue: sum(bucket.cost for bucket in queue)).append(bucket)
    for lane, queue in enumerate(queues):
        offset = program.reserve(max((bucket.size for bucket in queue), default=0))
        for bucket in queue:
            bucket.add_to(program, offset, lane, alone=len(buckets) == 1)
    return lanes


def _fill(jobs: Sequence[Job], limit: int, lanes: int) -> list[Bucket]:
    """The fewest buckets of about equal size that fit."""
    matrices = sum(job.count for job in jobs)
    parts = max(1, 4 * sum(job.count * job.weight for job in jobs) // limit)
    while True:
        if parts > 1:
            parts = -(-parts // lanes) * lanes
        buckets = [Bucket(part) for part in _divide(jobs, parts)]
        if all(bucket.size <= limit or bucket.polar.batch == 1 for bucket in buckets):
            return buckets
        parts += 1 + parts // 16 if parts < matrices else parts


def _divide(jobs: Sequence[Job], parts: int) -> Iterator[list[Job]]:
    """Each matrix goes to the part in which its middle falls, by weight."""
    total = sum(job.count * job.weight for job in jobs)
    shares: dict[int, list[Job]] = {}
    before = 0
    for job in jobs:
        owners = ((2 * before + (2 * i + 1) * job.weight) * parts // (2 * total) for i in range(job.count))
        first = job.first
        for part, members in groupby(owners):
            count = len(list(members))
            shares.setdefault(part, []).append(replace(job, first=first, count=count))
            first += count
        before += job.count * job.weight
    return iter(shares.values())


def _place(lifetimes: dict[Region, tuple[int, int]]) -> int:
    """Gives each region, largest first, the lowest offset that is free while it lives. Returns the bytes needed."""
    placed: list[Region] = []
    for region in sorted(lifetimes, key=lambda region: -region.size):
        born, dies = lifetimes[region]
        region.offset = 0
        for other in sorted(placed, key=lambda other: other.offset):
            meet = lifetimes[other][0] <= dies and born <= lifetimes[other][1]
            if meet and other.offset < region.offset + region.size:
                region.offset = max(region.offset, aligned_size(other.offset + other.size))
        placed.append(region)
    return max(region.offset + region.size for region in placed)
