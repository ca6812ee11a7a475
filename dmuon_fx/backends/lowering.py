"""Turns a fusion group into pointwise kernels: the counterpart of `TorchBackend.start` and `finish`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.job import Job
from ..kernels.pointwise.kernel import SUMS_BLOCK, Address, Pointwise
from ..plan.matrices import Block
from ..plan.plan import ElementwiseUse, Fusion, Pass
from .eligibility import StoredMatrices, is_dense, kernel_order
from .operands import PARAM, SKIP_MASK, STATE, UPDATE, Target
from .outputs import Blank, Order
from .step import Step


class Lowering:
    """One fusion group, whose tensors are all dense in `order`.

    An `offset` counts elements of the leaf's memory. `row` is where that lies along the leaf's first dimension, which
    follows from the offset if that dimension is the outermost.
    """

    def __init__(self, target: Target, step: Step, fusion: Fusion, order: Order) -> None:
        self.target, self.step, self.fusion, self.order = target, step, fusion, order
        self.result_dtype = torch.float16 if fusion.narrow else torch.float32
        self.index, self.shape = fusion.leaf.index, fusion.leaf.local_shape
        self.row_size = self.shape[1:].numel()
        update = step.update_of(fusion.leaf)
        self._dense = is_dense(update, order)
        self._applies = fusion.final and step.applies
        self._overwrites = (
            fusion.final and self._dense and step.targets is not None and update is step.targets[self.index]
        )
        self.allocates = not (self._applies or self._overwrites)

    def spans(self) -> Iterator[tuple[int, int]]:
        """The stretches of memory over which every rule has one formula."""
        borders = {part.stop * self.row_size for use in self.fusion.uses for part in use.parts}
        return pairwise(sorted({0, self.shape.numel(), *borders}))

    def flat_kernels(self) -> Iterator[Pointwise]:
        for first, end in self.spans():
            kernel = Pointwise.flat(end - first)
            self.finish(kernel, first, self.start(kernel, first))
            yield kernel

    def read_kernels(self) -> Iterator[Pointwise]:
        """For a group that only takes sums."""
        entries = self.fusion.before[-1].entries
        for first, end in self.spans():
            if lines := entries and entries.lines(self.order):
                kernel = Pointwise.over_lines((end - first) // (lines.depth * lines.inner), lines.depth, lines.inner)
            else:
                kernel = Pointwise.flat(end - first, SUMS_BLOCK)
            self.start(kernel, first)
            yield kernel

    def count_kernels(self) -> Iterator[Pointwise]:
        """These must run after every kernel that reads the counts."""
        for use in self._working(self.fusion.uses):
            if use.count_slot is not None:
                kernel = Pointwise.flat(1, block=32)
                old = kernel.load(self._at(STATE, use.count_slot, 0), self.step.state[use.count_slot].dtype)
                self.store_state(kernel, use.count_slot, 0, f"{old} + 1", old)
                yield kernel

    def stored(self, block: Block) -> StoredMatrices:
        assert self.fusion.matrix
        return StoredMatrices.of(self.fusion.matrix.view, block, self.shape, self.order)

    def job(self, block: Block) -> Job:
        assert self.fusion.matrix and self.fusion.matrix.stage.schedule
        stored = self.stored(block)
        return Job(
            self.fusion.matrix.stage.schedule,
            block.count,
            stored.shape,
            read=lambda kernel, matrix: self.start(kernel, self.locate(kernel, stored, matrix), block.start),
            write=lambda kernel, matrix, x: self.finish(kernel, self.locate(kernel, stored, matrix), x, block.start),
        )

    def locate(self, kernel: Pointwise, stored: StoredMatrices, matrix: int) -> int:
        """Points a new kernel over matrices at those from number `matrix` on, and returns its offset."""
        if stored.dense:
            return stored.start + matrix * stored.shape[0] * stored.shape[1]
        rows, cols, matrices = tables = stored.offsets()
        table = self.target.table(np.concatenate(tables))
        vectors = len(cols) % 4 == 0 and (cols - np.arange(len(cols)) % 4 == cols[::4].repeat(4)).all()
        vectors = vectors and not any((x % 4).any() for x in (rows, cols[::4], matrices))
        kernel.look_up(table, table._replace(offset=8 * (len(rows) + len(cols) + matrix)), bool(vectors))
        return stored.start

    def start(self, kernel: Pointwise, offset: int, row: int | None = None) -> str:
        if not self._dense:
            self.target.relay(self.index, self.order)
        value = self.load(kernel, UPDATE, self.index, offset)
        return self.apply_rules(kernel, self.fusion.before, offset, row, value, writes=not self.fusion.read_only)

    def finish(self, kernel: Pointwise, offset: int, value: str, row: int | None = None) -> None:
        value = self.apply_rules(kernel, self.fusion.after, offset, row, value)
        if self.fusion.final:
            value = self._unless_skipped(kernel, value, "0.0")
        if self._applies:
            total = f"{self.load(kernel, PARAM, self.index, offset)} + {value}"
            kernel.store(self._at(PARAM, self.index, offset), self.fusion.leaf.dtype, total)
        elif self._overwrites:
            kernel.store(self._at(UPDATE, self.index, offset), self._tensor(UPDATE, self.index).dtype, value)
        else:
            kernel.store(self.new_update(offset), self.result_dtype, value)

    def new_update(self, offset: int) -> Address:
        dtype = self.result_dtype
        return self.target.address(UPDATE, self.index, dtype.itemsize * offset, Blank(self.shape, self.order, dtype))

    def apply_rules(
        self,
        kernel: Pointwise,
        uses: Sequence[ElementwiseUse],
        offset: int,
        row: int | None,
        value: str,
        writes: bool = True,
    ) -> str:
        row = offset // self.row_size if row is None else row
        for use in self._working(uses):
            formula = next(part.formula for part in use.parts if row < part.stop)
            inputs = {"update": value}
            inputs |= {f"hyper.{name}": kernel.scalar(at) for name, at in self.target.hyper(use.position).items()}
            inputs |= {f"state.{name}": self.load(kernel, STATE, slot, offset) for name, slot in use.slots.items()}
            inputs |= {f"coefficient.{x}": self.coefficient(kernel, use, x, offset) for x in use.coefficients}
            if "param" in formula.inputs:
                inputs["param"] = self.load(kernel, PARAM, self.index, offset)
            if use.count_slot is not None:
                inputs["count"] = kernel.scalar(
                    self._at(STATE, use.count_slot, 0), self.step.state[use.count_slot].dtype
                )
            names = kernel.inline(formula, inputs)
            for name, slot in use.slots.items() if writes else ():
                new = names[formula.outputs[f"state.{name}"].name]
                self.store_state(kernel, slot, offset, new, inputs[f"state.{name}"])
            for name in use.terms:
                self.add_sum(kernel, use, name, offset, [names[x.name] for x in formula.factors(f"term.{name}")])
            value = names[formula.outputs["update"].name]
        return value

    def coefficient(self, kernel: Pointwise, use: ElementwiseUse, name: str, offset: int) -> str:
        if use.entries is None:
            return kernel.scalar(self.target.coefficients(use.position, name, torch.float64, use.first), torch.float64)
        lines = use.entries.lines(self.order)
        if lines.inner == 1 and lines.span:
            first = self.target.coefficients(use.position, name, torch.float32, use.first + lines.span.start)
            return kernel.line_scale(first, offset, lines.depth)
        first = self.target.coefficients(use.position, name, torch.float32, use.first)
        return kernel.line_lookup(first, self.target.table(lines.entries), offset, lines.depth, lines.inner)

    def add_sum(self, kernel: Pointwise, use: ElementwiseUse, name: str, offset: int, factors: Sequence[str]) -> None:
        entries: np.ndarray = np.zeros(1, dtype=np.int64)
        if lines := use.entries and use.entries.lines(self.order):
            entries = lines.entries[offset // lines.depth :][: kernel.lines]
        self.target.add_sum(use.position, use.terms[name], use.first + entries, kernel, factors)

    def load(self, kernel: Pointwise, role: int, index: int, offset: int) -> str:
        return kernel.load(self._at(role, index, offset), self._tensor(role, index).dtype)

    def store_state(
        self, kernel: Pointwise, slot: int, offset: int, new: str, old: str, skippable: bool = True
    ) -> None:
        like = self.step.state[slot]
        if self.step.in_place:
            address = self._at(STATE, slot, offset)
        else:
            order = self.order if self.step.plan.slots[slot].like is not None else tuple(range(like.ndim))
            address = self.target.address(STATE, slot, offset * like.itemsize, Blank(like.shape, order, like.dtype))
        kernel.store(address, like.dtype, self._unless_skipped(kernel, new, old, skippable))

    def _unless_skipped(self, kernel: Pointwise, taken: str, kept: str, if_skipped: bool = True) -> str:
        if self.step.absent:
            mask = self.target.address(SKIP_MASK, self.index + (0 if if_skipped else len(self.step.plan.leaves)))
        elif self.step.plan.may_skip and if_skipped:
            mask = self.target.address(SKIP_MASK, 0)
        else:
            return taken
        return kernel.let(f"tl.where({kernel.scalar(mask, torch.bool)} != 0, {kept}, {taken})")

    def _working(self, uses: Sequence[ElementwiseUse]) -> list[ElementwiseUse]:
        """Without parameters, a stage that reads them is idle: binding refuses any other."""
        return [use for use in uses if self.step.params is not None or not use.reads_param]

    def _tensor(self, role: int, index: int) -> Tensor:
        pools: dict[int, Any] = {UPDATE: self.step.updates, PARAM: self.step.params, STATE: self.step.state}
        return pools[role][index]

    def _at(self, role: int, index: int, offset: int) -> Address:
        return self.target.address(role, index, offset * self._tensor(role, index).itemsize)


def split_by_kernels(fusions: Sequence[Fusion], step: Step, on_gpu: bool) -> tuple[list[tuple[Fusion, Order]], Pass]:
    """The groups that kernels can take, each with its memory order, and the others."""
    pairs = [(x, kernel_order(step, x, on_gpu) if x.leaf.local_shape.numel() else "it is empty") for x in fusions]
    taken = [(fusion, order) for fusion, order in pairs if not isinstance(order, str)]
    return taken, Pass(tuple(fusion for fusion, order in pairs if isinstance(order, str)))
