"""Which of a step's tensors a program touches, so that later steps can hand it theirs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..kernels.pointwise.kernel import Address
from ..kernels.program import Program
from ..kernels.syrk.product import Kernels
from ..plan.hyper import Scalar, as_tensor
from ..plan.plan import ElementwiseUse
from ..selection import Selection
from .outputs import Blank, Order, Outputs
from .step import Step, cast

UPDATE, PARAM, STATE, SCALE, GATE, BUFFER, _OUTPUT = range(7)


def memory_order(x: Tensor) -> Order:
    """Its dimensions, outermost first."""
    return tuple(range(x.ndim) if x.is_contiguous() else sorted(range(x.ndim), key=x.stride, reverse=True))


def is_dense(x: Tensor, order: Order) -> bool:
    return x.permute(order).is_contiguous()


def dense_copy(x: Tensor, order: Order) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


class Target(Protocol):
    """What a run is lowered into."""

    def relay(self, index: int, order: Order) -> None:
        """Has this leaf's update copied into another memory order first."""

    def hyper(self, position: int) -> dict[str, Address]: ...

    def address(self, role: int, index: int, offset: int = 0, blank: Blank | None = None) -> Address:
        """Into the step's tensor or, given a `blank`, into the new one that will take its place."""


class StepProgram:
    """A program whose pools are the roles of a step's tensors."""

    def __init__(
        self, kernels: Kernels, step: Step, uses: Sequence[ElementwiseUse], outputs: Outputs | None = None
    ) -> None:
        self._stages = {use.position: use.stage for use in uses}
        names = [(at, name) for at, keywords in self.keywords(step).items() for name in keywords]
        self._numbers = {name: number for number, name in enumerate(names)}
        self.program = Program(kernels, len(names))
        self._outputs = outputs or Outputs(kernels.device)
        self._scales: dict[int, int] = {}
        self._written_roles = (PARAM if step.applies else UPDATE, STATE)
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
        if role == SCALE:
            index = self._scales.setdefault(index, len(self._scales))
        return self.program.operand(index, offset, role)

    def run(self, step: Step) -> None:
        allocations = self._outputs.allocate()
        self.launch(step, allocations)
        deliver(self._outputs, allocations, step)

    def launch(self, step: Step, allocations: Sequence[Tensor], buffer: Tensor | None = None) -> None:
        """For a program that shares its outputs with others."""
        if not self.program.launches:
            return
        device, keywords = self.program.kernels.device, self.keywords(step)
        numbers = [keywords[at][name] for at, name in self._numbers]
        numbers = [x if isinstance(x, float) else as_tensor(x, torch.float32, device) for x in numbers]
        updates = list(step.updates) if self.relaid else step.updates
        for index, order in self.relaid.items():
            updates[index] = dense_copy(step.update_of(step.plan.leaves[index]), order)
        scales = [cast(step.scales[at], torch.float64).contiguous() for at in self._scales]
        pools: Any = (updates, step.params, step.state, scales, (step.finite, step.live), (buffer,), allocations)

        def begin_writing() -> None:
            step.wrote |= step.in_place

        self.program.run(pools, numbers, begin_writing)
        if step.in_place:  # so that autograd notices if it still needs the old values
            for role, written in self._written:
                increment_version(written.take(pools[role]))

    @cached_property
    def _written(self) -> list[tuple[int, Selection]]:
        return [(role, used) for role in self._written_roles if (used := self.program.used(role)).positions]


def deliver(outputs: Outputs, allocations: Sequence[Tensor], step: Step) -> None:
    outputs.deliver(allocations, {UPDATE: step.updates, STATE: step.state})
