"""Norms and sweeps as compiled loops on the CPU. Runs become the same rows as for a GPU's kernels."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import is_
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...cache import ByPart, LruCache
from ...kernels.pointwise.kernel import ARENA, NOTHING, Address, Pointwise
from ...kernels.program import aligned_size
from ...plan.plan import FORMAT, Fusion, Pass
from ...plan.tree import Leaf
from ...runtime.signature import Signature
from ...settings import current_workspace_limit
from ..lowering import Lowering, lower_runs
from ..operands import StepProgram, deliver, is_dense, memory_order
from ..outputs import Blank, Order
from ..step import Step
from ..torch.backend import TorchBackend
from ..vmap import VmapBatch
from . import is_ordinary
from .memory import Recycler
from .passes import STRETCH, norm_kernel
from .polar import BlockPolar, block_polar
from .program import CPU, NO_KERNELS, CpuProgram

T = TypeVar("T")

# The entries that a thread packs, orthogonalizes and applies while they are in its cache.
_CACHED = 1 << 17


class CpuBackend(TorchBackend):
    """For a step that is plain or under one vmap. What the loops cannot take is left to torch operations."""

    def __init__(self, step: Step, programs: LruCache[Any]) -> None:
        super().__init__(step)
        self._members, self._limit, self._gradients = VmapBatch.of(step), current_workspace_limit(), list(step.updates)
        setting = (self._members, self._limit, torch.get_num_threads(), step.in_place, step.applies)
        self._prepared: ByPart = programs.get(setting, ByPart)

    def squared_norms(self, leaves: tuple[Leaf, ...]) -> Tensor:
        norms = self._once(leaves, lambda: _Norms(self.step, leaves, self._members))
        return norms.run(self.step) if norms else super().squared_norms(leaves)

    def sweep(self, sweep: Pass) -> None:
        if program := self._once(sweep, lambda: _SweepProgram(self.step, sweep.fusions, self._members, self._limit)):
            program.run(self.step)
            sweep = program.rest
        if sweep.fusions:
            super().sweep(sweep)

    def _once(self, part_of_plan: object, prepare: Callable[[], T]) -> T | None:
        """A binding fixes the form of the caller's tensors, but not of what one phase hands to the next."""
        step = self.step
        form = None if all(map(is_, step.updates, self._gradients)) else Signature(step.updates)

        def checked() -> T | None:
            if form:
                form.seal()
            updates = [x for x in step.updates if x is not None]
            return prepare() if all(map(is_ordinary, chain(updates, step.params or (), step.state))) else None

        return self._prepared.get(part_of_plan, form, checked)


class _Norms:
    def __init__(self, step: Step, leaves: Sequence[Leaf], members: VmapBatch) -> None:
        updates = {leaf.index: step.update_of(leaf) for leaf in leaves}
        self._scattered = [i for i, x in updates.items() if not is_dense(x, memory_order(x))]
        self._program = program = CpuProgram(members)
        rows: dict[torch.dtype, list[list[Address]]] = {}
        owners: list[int] = []
        for i, x in updates.items():
            for first in range(0, x.numel(), STRETCH):
                size = Address(NOTHING, min(STRETCH, x.numel() - first))
                row = [size, program.operand(i, first * x.itemsize), Address(ARENA, 8 * len(owners))]
                rows.setdefault(x.dtype, []).append(row)
                owners.append(i)
        for dtype, group in rows.items():
            program.add_pass(norm_kernel(dtype), group, apart=8 * len(owners))
        program.scratch = 8 * len(owners) * members.count
        self._owners = torch.tensor(owners, dtype=torch.int64, device=CPU)

    def run(self, step: Step) -> Tensor:
        members, length = self._program.members, len(step.plan.leaves)
        updates: list[Any] = list(step.updates)
        for i in self._scattered:
            updates[i] = updates[i].contiguous()
        sums = self._program.run([updates]).view(torch.float64).view(*members.shape, len(self._owners))
        return members.wrap(sums.new_zeros(*members.shape, length).index_add_(-1, self._owners, sums))


class _SweepProgram(StepProgram):
    """For any step whose tensors have this one's forms. Under vmap, it is lowered as if for one member."""

    program: CpuProgram

    def __init__(self, step: Step, fusions: Sequence[Fusion], members: VmapBatch, limit: int) -> None:
        super().__init__(NO_KERNELS, step, [use for fusion in fusions for use in fusion.before + fusion.after])
        self.program = program = CpuProgram(members, len(self._numbers))
        self._orders: dict[int, Order] = {}
        self._ranks: dict[int, int] = {}

        taken, self.rest = lower_runs(fusions, step, [self])
        for x in taken:
            x.result_dtype = torch.float32  # a polar factor is not fp16 here
        self._add_matrices(taken, limit)
        flat_rows = (row for x in taken if not x.fusion.matrix for row in x.flat_rows())
        program.add_elementwise(flat_rows, fresh=not step.in_place)
        program.add_elementwise(row for x in taken for row in x.count_rows())
        self._recycler = Recycler(self._outputs.placeholders())

    def _add_matrices(self, lowerings: Sequence[Lowering], limit: int) -> None:
        alike: dict[tuple[int, int, Any], list[tuple[Lowering, int]]] = {}
        for x in lowerings:
            if x.fusion.matrix:
                for block in x.fusion.matrix.blocks:
                    matrices = alike.setdefault((block.rows, block.cols, x.fusion.matrix.stage.identity), [])
                    matrices += [
                        (x, block.start * x.row_size + i * block.rows * block.cols) for i in range(block.count)
                    ]
        members = self.program.members.count
        for (rows, cols, schedule), matrices in alike.items():
            polar, size = block_polar(rows, cols, schedule), rows * cols
            cached = polar.workers(len(matrices) * members) * max(1, _CACHED // size)
            most = max(1, min(cached, limit // (4 * size + polar.arena_bytes)) // members)
            for i in range(0, len(matrices), most):
                self._add_batch(polar, matrices[i : i + most])

    def _add_batch(self, polar: BlockPolar, matrices: Sequence[tuple[Lowering, int]]) -> None:
        """Each is a run and the offset of a matrix in it. They are orthogonalized in place, at the arena's start."""
        program, size = self.program, polar.rows * polar.cols
        before, after = ([Pointwise.flat(size) for _ in matrices] for _ in range(2))
        for i, (x, first) in enumerate(matrices):
            place = Address(ARENA, 4 * size * i)
            before[i].store(place, torch.float32, x.start(before[i], first))
            x.finish(after[i], first, after[i].load(place, torch.float32))
        count = len(matrices) * program.members.count
        workers, end = polar.workers(count), aligned_size(4 * size * count)
        program.scratch = max(program.scratch, end + workers * polar.arena_bytes)
        program.add_elementwise(before, apart=4 * size * len(matrices))
        program.launches.append(lambda _, arena: polar.run(arena, arena, count, arena + end, workers))
        program.add_elementwise(after, apart=4 * size * len(matrices))

    def relay(self, index: int, order: Order) -> None:
        self._orders[index] = order

    def address(self, role: int, index: int, offset: int = 0, blank: Blank | None = None) -> Address:
        if blank:
            blank = self.program.members.widen(blank)
            self._ranks[self._outputs.place(role, index, blank)[0]] = len(blank.shape)
        return super().address(role, index, offset, blank)

    def run(self, step: Step) -> None:
        for index, order in self._orders.items():  # only its memory is read
            step.updates[index] = step.update_of(step.plan.leaves[index]).permute(order).contiguous()
        members = self.program.members
        owner = members.stacked(step.state[FORMAT]).untyped_storage()  # each state hands it on to the next
        allocations = [members.wrap(x, x.ndim - self._ranks[i]) for i, x in enumerate(self._recycler.allocate(owner))]
        self.launch(step, allocations)
        deliver(self._outputs, allocations, step)
