"""Which of a step's tensors a program touches, so that later steps can hand it theirs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..kernels.launch import LAST
from ..kernels.pointwise.kernel import Address, Pointwise
from ..kernels.program import Program
from ..kernels.sums import LineSums
from ..kernels.syrk.product import Kernels
from ..plan.hyper import Scalar, as_tensor
from ..plan.plan import ElementwiseUse, Read, Reduce
from ..plan.stages import Stage
from ..selection import Selection
from .eligibility import dense_copy
from .outputs import Blank, Order, Outputs
from .step import Step, cast, moved

UPDATE, PARAM, STATE, SKIP_MASK, BUFFER, _COEFFICIENTS, _TABLE, _OUTPUT = range(8)


class Target(Protocol):
    """What a fusion group is lowered into."""

    def relay(self, index: int, order: Order) -> None:
        """Has this leaf's update copied into another memory order first."""

    def hyper(self, position: int) -> dict[str, Address]: ...

    def address(self, role: int, index: int, offset: int = 0, blank: Blank | None = None) -> Address:
        """Into the step's tensor or, given a `blank`, into the new one that will take its place."""

    def coefficients(self, position: int, name: str, dtype: torch.dtype, entry: int) -> Address: ...

    def table(self, values: np.ndarray) -> Address:
        """Of a constant int64 vector."""

    def add_sum(self, position: int, row: int, entries: np.ndarray, kernel: Pointwise, factors: Sequence[str]) -> None:
        """Has the kernel sum the product of `factors`, for a term's row and an entry for each of its lines."""


class StepProgram:
    """A program whose pools are the roles of a step's tensors. It takes the sums of `read`, or else writes."""

    def __init__(
        self,
        kernels: Kernels,
        step: Step,
        uses: Sequence[ElementwiseUse],
        outputs: Outputs | None = None,
        read: Read | None = None,
        batch: tuple[int, ...] = (),
        rules: Iterable[Reduce] = (),
    ) -> None:
        self._stages: dict[int, Stage] = {use.position: use.stage for use in uses}
        self._stages |= {x.position: x.stage for x in rules if x.formulas}
        names = [(at, name) for at, keywords in self.keywords(step).items() for name in keywords]
        self._numbers = {name: number for number, name in enumerate(names)}
        self.program = Program(kernels, len(names))
        self._outputs = outputs or Outputs(kernels.device)
        self._coefficients: dict[tuple[int, str, torch.dtype], int] = {}
        self._tables: dict[bytes, int] = {}
        self._read, self._riding, self._batch = read, step.plan.riding, batch
        self._sums: dict[Read, LineSums] = {}
        self._written_roles = (PARAM if step.applies else UPDATE, STATE) if step.in_place and not read else ()
        self.relaid: dict[int, Order] = {}

    def keywords(self, step: Step) -> dict[int, Mapping[str, Scalar]]:
        return {at: stage.keywords(step.hyper[at]) for at, stage in self._stages.items()}

    def relay(self, index: int, order: Order) -> None:
        self.relaid[index] = order

    def hyper(self, position: int) -> dict[str, Address]:
        return {name: self.program.number(number) for (at, name), number in self._numbers.items() if at == position}

    def address(self, role: int, index: int, offset: int = 0, blank: Blank | None = None) -> Address:
        if blank:
            number, start = self._outputs.place(role, index, blank)
            return self.program.operand(number, start + offset, _OUTPUT)
        return self.program.operand(index, offset, role)

    def coefficients(self, position: int, name: str, dtype: torch.dtype, entry: int) -> Address:
        number = self._coefficients.setdefault((position, name, dtype), len(self._coefficients))
        return self.address(_COEFFICIENTS, number, entry * dtype.itemsize)

    def table(self, values: np.ndarray) -> Address:
        return self.address(_TABLE, self._tables.setdefault(values.tobytes(), len(self._tables)))

    def add_sum(
        self, position: int, row: int, entries: np.ndarray, kernel: Pointwise, factors: Sequence[str], sample: int = 0
    ) -> None:
        read = self._read or self._riding[position]
        if read not in self._sums:
            self._sums[read] = LineSums(self.program, (*self._batch, *read.shape))
        self._sums[read].add(kernel, factors, (sample * read.shape[0] + row) * read.shape[1] + entries)

    def finish_sums(self, read: Read) -> tuple[Address, np.ndarray]:
        """For kernels that read the sums."""
        return self._sums[read].finish(LAST)

    def sums(self, arena: Tensor) -> Tensor:
        """Those of its read, which are good until the next run."""
        assert self._read
        return self._sums[self._read].result(arena)

    def run(self, step: Step, *buffers: Tensor) -> None:
        allocations = self._outputs.allocate()
        self.launch(step, allocations, *buffers)
        deliver(self._outputs, allocations, step)

    def launch(self, step: Step, allocations: Sequence[Tensor], *buffers: Tensor) -> Tensor | None:
        """For a program that shares its outputs with others, or has none. Returns its arena, if it ran."""
        if not self.program.launches:
            return None
        device, keywords, tables = self.program.kernels.device, self.keywords(step), self._completed
        numbers = [keywords[at][name] for at, name in self._numbers]
        numbers = [x if isinstance(x, float) else as_tensor(x, torch.float32, device) for x in numbers]
        updates = list(step.updates) if self.relaid else step.updates
        for index, order in self.relaid.items():
            updates[index] = dense_copy(step.update_of(step.plan.leaves[index]), order)
        coefficients = [
            moved(cast(step.coefficients[at][name], dtype), device).contiguous()
            for at, name, dtype in self._coefficients
        ]
        masks = () if self._read else self._skip_masks(step)
        pools: Any = (updates, step.params, step.state, masks, buffers, coefficients, tables, allocations)

        def begin_writing() -> None:
            step.wrote |= bool(self._written_roles)

        arena = self.program.run(pools, numbers, begin_writing)
        for role, written in self._written:  # so that autograd notices if it still needs the old values
            increment_version(written.take(pools[role]))
        for read, sums in () if self._read else self._sums.items():
            step.add_sums(read.reductions[0].position, sums.result(arena))
        return arena

    def _skip_masks(self, step: Step) -> list[Tensor | None]:
        """The vote to skip. If gradients are missing: by leaf whether it must stay as it is, then whether it has none.

        Each leaf's mask is a pointer to the vote or to a constant, so no pattern takes any work on the device.
        """
        skip = None if step.skip is None else moved(step.skip, self.program.kernels.device)
        if not step.absent:
            return [skip]
        (no, yes), count = self._constants, len(step.plan.leaves)
        masks: list[Tensor | None] = [no if skip is None else skip] * count + [no] * count  # type: ignore[assignment]
        for index in step.absent:
            masks[index] = masks[count + index] = yes
        return masks

    @cached_property
    def _constants(self) -> list[Tensor]:
        """False and true, for each sample."""
        return [torch.from_numpy(np.full(self._batch, x)).to(self.program.kernels.device) for x in (False, True)]

    @cached_property
    def _completed(self) -> list[Tensor]:
        """Before the first run, adds the launches that complete the sums. Returns the tables."""
        for sums in self._sums.values():
            if not sums.finished:
                sums.finish(LAST)
        device = self.program.kernels.device
        return [torch.from_numpy(np.frombuffer(values, np.int64).copy()).to(device) for values in self._tables]

    @cached_property
    def _written(self) -> list[tuple[int, Selection]]:
        return [(role, used) for role in self._written_roles if (used := self.program.used(role)).positions]


def deliver(outputs: Outputs, allocations: Sequence[Tensor], step: Step) -> None:
    outputs.deliver(allocations, {UPDATE: step.updates, STATE: step.state})
