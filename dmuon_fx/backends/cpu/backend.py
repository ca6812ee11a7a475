"""Norms and passes as compiled loops on the CPU, from the same statements as a GPU's pointwise kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...cache import ByPart, LruCache
from ...kernels.pointwise.kernel import ARENA, NOTHING, Address, Pointwise
from ...kernels.program import aligned_size
from ...plan.plan import FORMAT, Fusion, Pass, Read
from ...settings import current_workspace_limit
from ..eligibility import is_dense, memory_order
from ..lowering import Lowering, split_by_kernels
from ..operands import StepProgram, deliver
from ..outputs import Blank, Order
from ..step import Step, moved
from ..torch.backend import TorchBackend
from ..vmap import VmapBatch
from .memory import Recycler
from .passes import STRETCH, norm_kernel
from .polar import BlockPolar, block_polar
from .program import CPU, NO_KERNELS, CpuProgram

# The entries that a thread packs, orthogonalizes and applies while they are in its cache.
_CACHED = 1 << 17


class CpuBackend(TorchBackend):
    """For a step that is plain or under one vmap. What the loops cannot take is left to torch operations."""

    def __init__(self, step: Step, programs: LruCache[Any]) -> None:
        super().__init__(step)
        self._batch, self._limit, self._programs = VmapBatch.of(step), current_workspace_limit(), programs

    def sums(self, read: Read) -> Tensor:
        norms = self._once(read, lambda: _Norms(self.step, read, self._batch))
        sums = norms.run(self.step)
        return moved(sums, self.step.plan.device) + super().sums(norms.rest) if norms.rest.fusions else sums

    def run_pass(self, phase: Pass) -> None:
        program = self._once(phase, lambda: _PassProgram(self.step, phase.fusions, self._batch, self._limit))
        program.run(self.step)
        if program.rest.fusions:
            super().run_pass(program.rest)

    def _once[T](self, phase: Pass | Read, prepare: Callable[[], T]) -> T:
        step = self.step
        setting = (self._batch, self._limit, torch.get_num_threads(), step.in_place, step.applies, bool(step.absent))
        prepared: ByPart = self._programs.get(setting, ByPart)
        return prepared.get(phase, step.forms(phase), prepare)


class _Norms:
    def __init__(self, step: Step, read: Read, batch: VmapBatch) -> None:
        taken, rest = split_by_kernels(read.fusions, step, on_gpu=False)
        self.rest = replace(read, fusions=rest.fusions)
        entries = {
            x.leaf.index: next(iter(x.before[0].terms.values())) * read.shape[1] + x.leaf.index for x, _ in taken
        }
        updates = {fusion.leaf.index: step.update_of(fusion.leaf) for fusion, _ in taken}
        self._scattered = [i for i, x in updates.items() if not is_dense(x, memory_order(x))]
        self._program = program = CpuProgram(batch)
        rows: dict[torch.dtype, list[list[Address]]] = {}
        owners: list[int] = []
        for i, x in updates.items():
            for first in range(0, x.numel(), STRETCH):
                size = Address(NOTHING, min(STRETCH, x.numel() - first))
                row = [size, program.operand(i, first * x.itemsize), Address(ARENA, 8 * len(owners))]
                rows.setdefault(x.dtype, []).append(row)
                owners.append(entries[i])
        for dtype, group in rows.items():
            program.add_pass(norm_kernel(dtype), group, apart=8 * len(owners))
        program.scratch = 8 * len(owners) * batch.count
        self._owners = torch.tensor(owners, dtype=torch.int64, device=CPU)

    def run(self, step: Step) -> Tensor:
        batch, shape = self._program.batch, self.rest.shape
        updates: list[Any] = list(step.updates)
        for i in self._scattered:
            updates[i] = updates[i].contiguous()
        sums = self._program.run([updates]).view(torch.float64).view(*batch.shape, len(self._owners))
        sums = sums.new_zeros(*batch.shape, shape[0] * shape[1]).index_add_(-1, self._owners, sums)
        return batch.wrap(sums.view(*batch.shape, *shape))


class _PassProgram(StepProgram):
    """For any step whose tensors have this one's forms. Under vmap, it is lowered as if for one sample."""

    program: CpuProgram

    def __init__(self, step: Step, fusions: Sequence[Fusion], batch: VmapBatch, limit: int) -> None:
        super().__init__(NO_KERNELS, step, [use for fusion in fusions for use in fusion.uses])
        self.program = program = CpuProgram(batch, len(self._numbers))
        self._orders: dict[int, Order] = {}
        self._ranks: dict[int, int] = {}

        pairs, self.rest = split_by_kernels(fusions, step, on_gpu=False)
        taken = [Lowering(self, step, *pair) for pair in pairs]
        for x in taken:
            x.result_dtype = torch.float32  # a polar factor is not fp16 here
        self._add_matrices(taken, limit)
        flat = (kernel for x in taken if not x.fusion.matrix for kernel in x.flat_kernels())
        program.add_elementwise(flat, fresh=not step.in_place)
        program.add_elementwise(kernel for x in taken for kernel in x.count_kernels())
        self._recycler = Recycler(self._outputs.placeholders())

    def _add_matrices(self, lowerings: Sequence[Lowering], limit: int) -> None:
        alike: dict[tuple[int, int, Any], list[tuple[Lowering, int, int]]] = {}
        for x in lowerings:
            if x.fusion.matrix:
                for block in x.fusion.matrix.blocks:
                    stored, size = x.stored(block), block.rows * block.cols
                    matrices = alike.setdefault((*stored.shape, x.fusion.matrix.stage.schedule), [])
                    matrices += [(x, stored.start + i * size, block.start) for i in range(block.count)]
        samples = self.program.batch.count
        for (rows, cols, schedule), matrices in alike.items():
            polar, size = block_polar(rows, cols, schedule), rows * cols
            cached = polar.workers(len(matrices) * samples) * max(1, _CACHED // size)
            most = max(1, min(cached, limit // (4 * size + polar.arena_bytes)) // samples)
            for i in range(0, len(matrices), most):
                self._add_batch(polar, matrices[i : i + most])

    def _add_batch(self, polar: BlockPolar, matrices: Sequence[tuple[Lowering, int, int]]) -> None:
        """Each is a group, a matrix's offset and its block's first row. They are packed at the arena's start."""
        program, size = self.program, polar.rows * polar.cols
        before, after = ([Pointwise.flat(size) for _ in matrices] for _ in range(2))
        for i, (x, first, row) in enumerate(matrices):
            place = Address(ARENA, 4 * size * i)
            before[i].store(place, torch.float32, x.start(before[i], first, row))
            x.finish(after[i], first, after[i].load(place, torch.float32), row)
        count = len(matrices) * program.batch.count
        workers, end = polar.workers(count), aligned_size(4 * size * count)
        program.scratch = max(program.scratch, end + workers * polar.arena_bytes)
        program.add_elementwise(before, apart=4 * size * len(matrices))
        program.launches.append(lambda _, arena: polar.run(arena, arena, count, arena + end, workers))
        program.add_elementwise(after, apart=4 * size * len(matrices))

    def relay(self, index: int, order: Order) -> None:
        self._orders[index] = order

    def address(self, role: int, index: int, offset: int = 0, blank: Blank | None = None) -> Address:
        if blank:
            blank = self.program.batch.widen(blank)
            self._ranks[self._outputs.place(role, index, blank)[0]] = len(blank.shape)
        return super().address(role, index, offset, blank)

    def run(self, step: Step, *buffers: Tensor) -> None:
        for index, order in self._orders.items():  # only its memory is read
            step.updates[index] = step.update_of(step.plan.leaves[index]).permute(order).contiguous()
        batch = self.program.batch
        owner = batch.stacked(step.state[FORMAT]).untyped_storage()  # each state hands it on to the next
        allocations = [batch.wrap(x, x.ndim - self._ranks[i]) for i, x in enumerate(self._recycler.allocate(owner))]
        self.launch(step, allocations)
        deliver(self._outputs, allocations, step)
