"""Shares matrices out into buckets that fit the workspace, and adds each bucket's launches to a program."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, zip_longest

from ..polar import Schedule
from .job import Job
from .launch import Stream
from .normalize import normalize, records_for
from .pointwise.kernel import ARENA, BLOCK, Address, Pointwise
from .program import Program, aligned_size
from .syrk.product import Product, Region, SplitKSum
from .syrk.tiled_polar import TiledPolar

# Two buckets run side by side, so that one's passes and products fill the gaps in the other's factorisation.
_STREAMS = 2
_SPARE_FOR_PASSES = 1 / 8  # of the SMs

type Epilogue = Callable[[Sequence[tuple[Job, Address]], int, Stream], Sequence[Job]]
"""Adds launches between a bucket's products and its writes. It gets each job with the address of its padded results,
and the offset of the spare bytes, and returns the jobs to write."""


class Bucket:
    """Jobs with one schedule and short side, in order of stack."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.stacks = [list(alike) for _, alike in groupby(jobs, key=lambda job: job.stack)]
        shapes = [(sum(job.count for job in stack), *stack[0].stack) for stack in self.stacks]
        self.polar = TiledPolar(shapes, jobs[0].schedule)
        self.records = records_for(self.polar.source)
        self.spare = Region(sum(job.count * job.spare for job in jobs))
        self.cost = self.polar.side * sum(job.count * job.weight for job in jobs)
        self.regions = self._lifetimes()
        self.size = _place(self.regions)

    def _lifetimes(self) -> dict[Region, tuple[int, int]]:
        polar, end = self.polar, len(self.polar.steps)
        lifetimes = {self.records: (-1, -1), polar.factors: (-1, end), polar.source.matrices[0].region: (-1, -1)}
        lifetimes[self.spare] = (end, end)
        for time, operands in enumerate([*(step.operands for step in polar.steps), polar.result.matrices]):
            for operand in operands:
                lifetimes[operand.region] = (lifetimes.get(operand.region, (time,))[0], time)
        return lifetimes

    def add_to(self, program: Program, offset: int, stream: int, spare: float, epilogue: Epilogue | None) -> None:
        for region in self.regions:
            region.offset += offset
        polar, kernels = self.polar, program.kernels
        packs, results = [], []
        for stack, source, result in zip(self.stacks, polar.source.matrices, polar.result.matrices, strict=True):
            start = source.start
            for job in stack:
                packs.append(pack := Pointwise.matrices(job.count, job.shape, job.padded))
                records = Address(ARENA, self.records.offset + 8 * start // (2 * BLOCK))
                pack.pack(Address(ARENA, source.region.offset + start), records, job.read(pack, job.first))
                results.append((job, Address(ARENA, result.region.offset + start)))
                start += job.count * source.matrix_bytes
        program.add_pointwise(packs, Stream(stream))
        launches = normalize(polar.source, self.records, kernels.device)
        for step in polar.steps:
            if isinstance(step, Product):
                launches.append(kernels.product(step, spare))
            else:
                launches.append(
                    kernels.split_k_sum(step) if isinstance(step, SplitKSum) else kernels.block_factor(step)
                )
        program.launches += [(Stream(stream, urgent=True), launch) for launch in launches]
        jobs = epilogue(results, self.spare.offset, Stream(stream)) if epilogue else [job for job, _ in results]
        unpacks = [Pointwise.matrices(job.count, job.shape, job.padded) for job in jobs]
        for job, (_, address), unpack in zip(jobs, results, unpacks, strict=True):
            job.write(unpack, job.first, unpack.unpack(address))
        program.add_pointwise(unpacks, Stream(stream))


def add_jobs(
    program: Program,
    jobs: Sequence[Job],
    limit: int,
    epilogue: Epilogue | None = None,
    most_streams: int = _STREAMS,
    spare: float = 0.0,
) -> int:
    """Returns how many streams were used. Scratch passes `limit` only if one matrix alone does.

    `spare` is the share of the SMs that the caller needs for other work.
    """
    kinds: dict[tuple[Schedule, int], list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.stack):
        kinds.setdefault((job.schedule, min(job.padded)), []).append(job)
    for streams in range(most_streams, 0, -1):
        buckets = [bucket for kind in kinds.values() for bucket in _fill(kind, max(1, limit // streams), streams)]
        if all(bucket.size <= limit // streams for bucket in buckets):
            break
    queues: list[list[Bucket]] = [[] for _ in range(streams)]
    for bucket in sorted(buckets, key=lambda bucket: -bucket.cost):
        min(queues, key=lambda queue: sum(bucket.cost for bucket in queue)).append(bucket)
    offsets = [program.reserve(max((bucket.size for bucket in queue), default=0)) for queue in queues]
    spare = max(spare, _SPARE_FOR_PASSES * (len(buckets) > 1))
    for turn in zip_longest(*queues):  # in turns, so that no stream waits while the host feeds another
        for stream, bucket in enumerate(turn):
            if bucket:
                bucket.add_to(program, offsets[stream], stream, spare, epilogue)
    return streams


def _fill(jobs: Sequence[Job], limit: int, streams: int) -> list[Bucket]:
    """The fewest buckets of about equal size that fit."""
    matrices = sum(job.count for job in jobs)
    parts = max(1, 4 * sum(job.count * job.weight for job in jobs) // limit)
    while True:
        if parts > 1:
            parts = -(-parts // streams) * streams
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
