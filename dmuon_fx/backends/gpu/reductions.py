"""Runs a reduction inside a bucket, on the polar factors where the products left them.

Kernels take the sums and copy the state into the bucket's spare scratch. The rule runs on that as torch operations,
and kernels then read its results from there. A traced rule is one kernel in place of all that follows the sums.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from ...kernels.job import Job
from ...kernels.launch import HostCall, Stream
from ...kernels.pointwise.clip import add_rule
from ...kernels.pointwise.kernel import ARENA, Address, Pointwise
from ...kernels.program import Program
from ...kernels.sums import LineSums
from ...plan.matrices import Block
from ...plan.plan import Batch, ElementwiseUse, Fusion, Read, Reduce
from ..eligibility import StoredMatrices
from ..lowering import Lowering
from ..operands import STATE, Target
from ..outputs import Order
from ..reduce import call_rule
from ..step import Step

_MOST_IN_A_BLOCK = 1 << 15  # a traced rule's kernel takes all of a matrix's entries in one block

_step: ContextVar[Step] = ContextVar("step")


@contextmanager
def running(step: Step) -> Iterator[None]:
    """A program outlives its steps, so its calls of rules find the present one here."""
    token = _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)


class _BucketLowering(Lowering):
    """While one job's kernels are written, it holds where that job's sums and coefficients lie in the bucket."""

    def __init__(self, target: Target, step: Step, fusion: Fusion, order: Order, reads: Sequence[Read]) -> None:
        super().__init__(target, step, fusion, order)
        self.reads = reads
        self.coefficients: dict[int, tuple[int | None, dict[str, Address]]] = {}
        self.sink: Callable[[Pointwise, int, Sequence[str]], None] | None = None

    def keeps_columns(self, reduce: Reduce, block: Block) -> bool:
        """Whether the reduction has an entry for each column of the matrixwise stage's matrices."""
        assert self.fusion.matrix
        view, blocks, over = reduce.views[self.index]
        alike = view.axes(self.shape, blocks[block.number]) == self.fusion.matrix.view.axes(self.shape, block)
        return over == ("column" if alike else "row")

    def stored(self, block: Block) -> StoredMatrices:
        assert self.fusion.matrix
        ordered = any(self.keeps_columns(read.reductions[0], block) for read in self.reads)
        return StoredMatrices.of(self.fusion.matrix.view, block, self.shape, self.order, ordered)

    def summed_axis(self, reduce: Reduce, block: Block) -> int | None:
        """Of the matrices as they are stored. None for both."""
        if reduce.stage.over == "matrix":
            return None
        return int(self.keeps_columns(reduce, block) == self.stored(block).transposed)

    def job(self, block: Block) -> Job:
        job, spare = super().job(block), 0
        for (reduce,) in (read.reductions for read in self.reads):
            vectors = len(reduce.rows) + len(reduce.stage.coefficients) + 2 * len(reduce.stage.state)
            spare += len(reduce.rows) * job.padded[0] * job.padded[1] // 4 + vectors * 8 * (max(job.shape) + 4)
        return replace(job, spare=spare, context=(self, block))

    def coefficient(self, kernel: Pointwise, use: ElementwiseUse, name: str, offset: int) -> str:
        if use.position not in self.coefficients:
            return super().coefficient(kernel, use, name, offset)
        axis, addresses = self.coefficients[use.position]
        return kernel.by_matrix(addresses[name], axis)

    def add_sum(self, kernel: Pointwise, use: ElementwiseUse, name: str, offset: int, factors: Sequence[str]) -> None:
        if self.sink:
            self.sink(kernel, use.terms[name], factors)
        else:
            super().add_sum(kernel, use, name, offset, factors)


@dataclass
class _Placed:
    """A job in a bucket."""

    job: Job
    result: Address
    lowering: _BucketLowering
    block: Block
    coefficients: dict[int, tuple[int | None, dict[str, Address]]] = field(default_factory=dict)

    def form(self, reduce: Reduce) -> tuple[tuple[int, ...], int]:
        own = reduce.views[self.lowering.index]
        return own.form(own.blocks[self.block.number])

    def entries(self, reduce: Reduce) -> int:
        """For each matrix."""
        return max(self.form(reduce)[0], default=1)

    def state(self, reduce: Reduce, name: str) -> tuple[int, int]:
        """The slot of a field, and the job's first entry in it."""
        leaf = self.lowering.fusion.leaf
        slot = next(x.slots[name][x.names.index(leaf.path)] for x in reduce.families if leaf.path in x.names)
        return slot, reduce.views[leaf.index].first(self.block.number) + self.job.first * self.entries(reduce)


class BucketReductions:
    def __init__(self, program: Program, reads: Mapping[int, Sequence[Read]]) -> None:
        self._program, self._reads = program, reads
        self._fusions = {
            read: {x.leaf.index: x for x in read.fusions} for read in {x for own in reads.values() for x in own}
        }

    def lowering(self, target: Target, step: Step, fusion: Fusion, order: Order) -> Lowering:
        if reads := self._reads.get(fusion.leaf.index):
            return _BucketLowering(target, step, fusion, order, reads)
        return Lowering(target, step, fusion, order)

    def add(self, jobs: Sequence[tuple[Job, Address]], spare: int, stream: Stream) -> list[Job]:
        """Adds one bucket's reductions. Returns its jobs, whose `write` now finds the coefficients."""

        def reserve(size: int) -> int:
            nonlocal spare
            spare += (size := -(-size // 16) * 16)
            return spare - size

        placed = {i: _Placed(job, result, *job.context) for i, (job, result) in enumerate(jobs) if job.context}
        reads = {read for x in placed.values() for read in x.lowering.reads}
        for read in sorted(reads, key=lambda read: read.reductions[0].position):
            own = [x for x in placed.values() if read in x.lowering.reads]
            self._add_read(read, sorted(own, key=lambda x: x.form(read.reductions[0])), reserve, stream)
        return [
            replace(job, write=partial(_write, placed[i])) if i in placed else job for i, (job, _) in enumerate(jobs)
        ]

    def _add_read(self, read: Read, placed: Sequence[_Placed], reserve: Callable[[int], int], stream: Stream) -> None:
        (reduce,), program = read.reductions, self._program
        firsts = list(accumulate((x.job.count * x.entries(reduce) for x in placed), initial=0))
        size = firsts[-1]
        sums = LineSums(program, (len(reduce.rows), size), reserve)
        coefficients = {name: reserve(4 * size) for name in reduce.stage.coefficients}
        program.add_pointwise([self._sums_kernel(read, x, sums, firsts[i], size) for i, x in enumerate(placed)], stream)
        totals, _ = sums.finish(stream)
        for x, first in zip(placed, firsts, strict=False):
            addresses = {name: Address(ARENA, offset + 4 * first) for name, offset in coefficients.items()}
            x.coefficients[reduce.position] = (x.lowering.summed_axis(reduce, x.block), addresses)
        if reduce.formulas and max(x.entries(reduce) for x in placed) <= _MOST_IN_A_BLOCK:
            own = [totals._replace(offset=totals.offset + 8 * first) for first in firsts]
            program.add_pointwise([_rule_kernel(reduce, x, own[i], size) for i, x in enumerate(placed)], stream)
            return

        old, new = ({name: reserve(8 * size) for name in reduce.stage.state} for _ in range(2))
        copies = [
            _state_kernels(
                reduce, x, name, Address(ARENA, old[name] + 8 * first), Address(ARENA, new[name] + 8 * first)
            )
            for x, first in zip(placed, firsts, strict=False)
            for name in reduce.stage.state
        ]
        batches = _batches([x.form(reduce) for x in placed], firsts, program.kernels.device)
        rule = partial(_run_rule, reduce, sums, batches, old, [(coefficients, torch.float32), (new, torch.float64)])
        program.add_pointwise((load for load, _ in copies), stream)
        program.launches.append((stream, lambda arena: HostCall(partial(rule, arena))))
        program.add_pointwise((store for _, store in copies), stream)

    def _sums_kernel(self, read: Read, x: _Placed, sums: LineSums, first: int, size: int) -> Pointwise:
        lowering, job = x.lowering, x.job
        kernel = Pointwise.tiles(job.count, job.shape, lowering.summed_axis(read.reductions[0], x.block), job.padded)
        offset = lowering.locate(kernel, lowering.stored(x.block), job.first)
        lowering.coefficients = x.coefficients
        lowering.sink = lambda kernel, row, factors: sums.add(
            kernel, factors, row * size + first + np.arange(kernel.lines)
        )
        uses = self._fusions[read][lowering.index].before
        lowering.apply_rules(kernel, uses, offset, x.block.start, kernel.unpack_tile(x.result), writes=False)
        lowering.sink = None
        return kernel


def _write(x: _Placed, kernel: Pointwise, matrix: int, value: str) -> None:
    x.lowering.coefficients = x.coefficients
    x.job.write(kernel, matrix, value)


def _rule_kernel(reduce: Reduce, x: _Placed, sums: Address, size: int) -> Pointwise:
    """`sums` are the job's of the first term, and those of the next lie `size` entries on."""
    lowering, entries = x.lowering, x.entries(reduce)
    kernel = Pointwise.tiles(x.job.count, (1, entries), None, tile=(1, max(256, 1 << (entries - 1).bit_length())))
    inputs = {f"hyper.{name}": kernel.scalar(at) for name, at in lowering.target.hyper(reduce.position).items()}
    inputs["size"] = kernel.constant(x.form(reduce)[1], wide=True)
    for name, row in reduce.rows.items():
        inputs[f"sums.{name}"] = kernel.load(sums._replace(offset=sums.offset + 8 * row * size), torch.float64)
    inputs |= {f"state.{name}": lowering.load(kernel, STATE, *x.state(reduce, name)) for name in reduce.stage.state}
    outputs = {f"coefficient.{name}": (at, torch.float32) for name, at in x.coefficients[reduce.position][1].items()}
    results = add_rule(kernel, reduce.formulas[0], inputs, outputs)
    for name in reduce.stage.state:
        new, old = f"{results[f'state.{name}']}.to(tl.float32)", inputs[f"state.{name}"]
        lowering.store_state(kernel, *x.state(reduce, name), new, old, skippable=not reduce.stage.records)
    return kernel


def _state_kernels(reduce: Reduce, x: _Placed, name: str, old: Address, new: Address) -> tuple[Pointwise, Pointwise]:
    """One that copies the job's part of a state vector to `old`, and one that writes it from `new`."""
    lowering, place = x.lowering, x.state(reduce, name)
    load, store = (Pointwise.flat(x.job.count * x.entries(reduce)) for _ in range(2))
    load.whole_vectors = store.whole_vectors = False  # they are short, and so need not compile twice
    load.store(old, torch.float64, lowering.load(load, STATE, *place))
    value, kept = f"{store.load(new, torch.float64)}.to(tl.float32)", lowering.load(store, STATE, *place)
    lowering.store_state(store, *place, value, kept, skippable=not reduce.stage.records)
    return load, store


def _batches(forms: Sequence[tuple[tuple[int, ...], int]], firsts: Sequence[int], device: torch.device) -> list[Batch]:
    """The calls of a rule, for jobs with these sums' shapes and sizes. Sums over whole matrices take only one."""
    if not forms[0][0]:
        sizes = np.repeat([size for _, size in forms], np.diff(firsts))
        return [Batch(slice(0, len(sizes)), (len(sizes),), torch.from_numpy(sizes).to(device))]
    batches, end = [], 0
    for (shape, size), alike in groupby(forms):
        span = slice(firsts[end], firsts[end := end + len(list(alike))])
        batches.append(Batch(span, ((span.stop - span.start) // shape[0], *shape), size))
    return batches


def _run_rule(
    reduce: Reduce,
    sums: LineSums,
    batches: Sequence[Batch],
    old: Mapping[str, int],
    results: Sequence[tuple[Mapping[str, int], torch.dtype]],
    arena: Tensor,
) -> None:
    """`old` and `results` have the byte offsets of vectors over all the bucket's entries."""

    def part(batch: Batch, offset: int, dtype: torch.dtype) -> Tensor:
        first = offset // dtype.itemsize
        return arena.view(dtype)[first + batch.span.start : first + batch.span.stop].view(batch.shape)

    by_term = sums.result(arena)
    for batch in batches:
        terms = {name: by_term[row, batch.span].view(batch.shape) for name, row in reduce.rows.items()}
        state = {name: part(batch, offset, torch.float64) for name, offset in old.items()}
        answers = call_rule(_step.get(), reduce, terms, state, batch.shape, batch.size)
        for values, (offsets, dtype) in zip(answers, results, strict=True):
            for name, offset in offsets.items():
                part(batch, offset, dtype).copy_(values[name])
