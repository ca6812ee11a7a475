"""Turns a run into table rows: the kernel engine's counterpart of `TorchBackend.start` and `finish`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..kernels.pointwise.kernel import Address, Pointwise
from ..plan.matrices import Block
from ..plan.plan import ElementwiseUse, Fusion, Pass
from ..polar import Schedule
from .eligibility import fallback_reason, shared_order
from .operands import GATE, PARAM, SCALE, STATE, UPDATE, Target, is_dense
from .outputs import Blank, Order
from .step import Step

if TYPE_CHECKING:
    from ..kernels.syrk.buckets import Job


class Lowering:
    """One run, whose tensors are all dense in `order`. An `offset` counts elements from the leaf's first."""

    def __init__(self, target: Target, step: Step, fusion: Fusion, order: Order) -> None:
        self.target, self.step, self.fusion, self.order = target, step, fusion, order
        self.result_dtype = torch.float16 if fusion.narrow else torch.float32
        self.index, self.shape = fusion.leaf.index, fusion.leaf.local_shape
        self.row_size = self.shape[1:].numel()
        update = step.update_of(fusion.leaf)
        if not (dense := is_dense(update, order)):
            target.relay(self.index, order)
        self._applies = fusion.final and step.applies
        self._overwrites = fusion.final and dense and step.targets is not None and update is step.targets[self.index]
        self.allocates = not (self._applies or self._overwrites)

    def flat_rows(self) -> Iterator[Pointwise]:
        uses = self.fusion.before + self.fusion.after
        borders = {0, self.shape.numel(), *(part.stop * self.row_size for use in uses for part in use.parts)}
        for first, end in pairwise(sorted(borders)):
            row = Pointwise.flat(end - first)
            self.finish(row, first, self.start(row, first))
            yield row

    def job(self, block: Block) -> "Job":
        from ..kernels.syrk.buckets import Job  # needs Triton, which the rest of a lowering does not

        schedule = self.fusion.matrix and self.fusion.matrix.stage.identity
        assert isinstance(schedule, Schedule)
        first, size = block.start * self.row_size, block.rows * block.cols
        return Job(
            schedule,
            block.count,
            (block.rows, block.cols),
            read=lambda row, matrix: self.start(row, first + matrix * size),
            write=lambda row, matrix, value: self.finish(row, first + matrix * size, value),
        )

    def count_rows(self) -> Iterator[Pointwise]:
        """These must run after every row that reads the counts."""
        for use in self._working(self.fusion.before + self.fusion.after):
            if use.count_slot is not None:
                row = Pointwise.flat(1, block=32)
                old = row.load(self._at(STATE, use.count_slot, 0), self.step.state[use.count_slot].dtype)
                self._store_state(row, use.count_slot, 0, f"{old} + 1", old)
                yield row

    def start(self, row: Pointwise, offset: int) -> str:
        value = self._load(row, UPDATE, self.index, offset)
        if self.fusion.scale:
            position, segment = self.fusion.scale
            scale = row.scalar(self.target.address(SCALE, position, 8 * segment), torch.float64)
            value = row.let(f"{value} * {scale}")
        return self._apply_rules(row, self.fusion.before, offset, value)

    def finish(self, row: Pointwise, offset: int, value: str) -> None:
        value = self._apply_rules(row, self.fusion.after, offset, value)
        if self.fusion.final:
            value = self._gated(row, value, "0.0")
        if self._applies:
            total = f"{self._load(row, PARAM, self.index, offset)} + {value}"
            row.store(self._at(PARAM, self.index, offset), self.fusion.leaf.dtype, total)
        elif self._overwrites:
            row.store(self._at(UPDATE, self.index, offset), self._tensor(UPDATE, self.index).dtype, value)
        else:
            row.store(self.new_update(offset), self.result_dtype, value)

    def new_update(self, offset: int) -> Address:
        dtype = self.result_dtype
        return self.target.address(UPDATE, self.index, dtype.itemsize * offset, Blank(self.shape, self.order, dtype))

    def _working(self, uses: Sequence[ElementwiseUse]) -> list[ElementwiseUse]:
        """Without parameters, a stage that reads them is idle: binding refuses any other."""
        return [use for use in uses if self.step.params is not None or not use.reads_param]

    def _apply_rules(self, row: Pointwise, uses: Sequence[ElementwiseUse], offset: int, value: str) -> str:
        for use in self._working(uses):
            formula = next(part.formula for part in use.parts if offset < part.stop * self.row_size)
            inputs = {"update": value}
            inputs |= {f"hyper.{name}": row.scalar(at) for name, at in self.target.hyper(use.position).items()}
            inputs |= {f"state.{name}": self._load(row, STATE, slot, offset) for name, slot in use.slots.items()}
            if "param" in formula.inputs:
                inputs["param"] = self._load(row, PARAM, self.index, offset)
            if use.count_slot is not None:
                inputs["count"] = row.scalar(self._at(STATE, use.count_slot, 0), self.step.state[use.count_slot].dtype)
            if use.lines:
                scales = self.target.address(SCALE, use.position, 8 * use.lines.first)
                inputs["row_scale"] = row.line_scale(scales, offset, use.lines.width)
            outputs = row.inline(formula, inputs)
            for name, slot in use.slots.items():
                self._store_state(row, slot, offset, outputs[f"state.{name}"], inputs[f"state.{name}"])
            value = outputs["update"]
        return value

    def _store_state(self, row: Pointwise, slot: int, offset: int, new: str, old: str) -> None:
        like = self.step.state[slot]
        if self.step.in_place:
            address = self._at(STATE, slot, offset)
        else:
            blank = Blank(like.shape, self.order if like.ndim else (), like.dtype)
            address = self.target.address(STATE, slot, offset * like.element_size(), blank)
        row.store(address, like.dtype, self._gated(row, new, old))

    def _gated(self, row: Pointwise, taken: str, skipped: str) -> str:
        if self.step.live is not None:
            gate = self.target.address(GATE, 1, self.index)
        elif self.step.finite is not None:
            gate = self.target.address(GATE, 0)
        else:
            return taken
        return row.let(f"tl.where({row.scalar(gate, torch.bool)} != 0, {taken}, {skipped})")

    def _tensor(self, role: int, index: int) -> Tensor:
        pools: dict[int, Any] = {UPDATE: self.step.updates, PARAM: self.step.params, STATE: self.step.state}
        return pools[role][index]

    def _at(self, role: int, index: int, offset: int) -> Address:
        return self.target.address(role, index, offset * self._tensor(role, index).element_size())

    def _load(self, row: Pointwise, role: int, index: int, offset: int) -> str:
        return row.load(self._at(role, index, offset), self._tensor(role, index).dtype)


def lower_runs(fusions: Sequence[Fusion], step: Step, targets: Sequence[Target]) -> tuple[list[Lowering], Pass]:
    """A lowering for each target of each run that kernels can take, and the other runs."""
    orders = [
        None if fallback_reason(fusion) or not fusion.leaf.local_shape.numel() else shared_order(step, fusion)
        for fusion in fusions
    ]
    pairs = list(zip(fusions, orders, strict=True))
    taken = [
        Lowering(target, step, fusion, order) for fusion, order in pairs if order is not None for target in targets
    ]
    return taken, Pass(tuple(fusion for fusion, order in pairs if order is None))
