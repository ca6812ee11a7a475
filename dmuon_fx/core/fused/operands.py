"""Which of a step's tensors a program touches, so that later steps can hand it theirs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...kernels.product import Kernels
from ...kernels.program import Program
from ...kernels.rows import Address
from ..hyper import as_tensor
from ..plan import ElementwiseUse
from ..step import Step

UPDATE, PARAM, STATE, SCALE, GATE, NEW_UPDATE, NEW_STATE, EXTRA = range(8)

Order = tuple[int, ...]


def memory_order(x: Tensor) -> Order:
    """Its dimensions, outermost first."""
    return tuple(range(x.ndim) if x.is_contiguous() else sorted(range(x.ndim), key=x.stride, reverse=True))


def is_dense(x: Tensor, order: Order) -> bool:
    return x.permute(order).is_contiguous()


def dense_copy(x: Tensor, order: Order) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


class Blank(NamedTuple):
    """A tensor to allocate."""

    shape: torch.Size
    order: Order
    dtype: torch.dtype


class Blanks:
    """Allocates tensors. Like ones come as views of one stack, which takes a third of the host time."""

    def __init__(self, blanks: Sequence[Blank]) -> None:
        places: dict[Blank, list[int]] = {}
        for place, blank in enumerate(blanks):
            places.setdefault(blank, []).append(place)
        self._stacks = []
        for (shape, order, dtype), alike in places.items():
            strides = torch.empty_permuted(shape, order, device="meta").stride()
            apart = -(-shape.numel() // 8) * 8  # keeps each on a 16-byte boundary
            self._stacks.append(((len(alike), *shape), (apart, *strides), dtype))
        stacked = [place for alike in places.values() for place in alike]
        self._positions = sorted(range(len(stacked)), key=stacked.__getitem__)

    def allocate(self, device: torch.device) -> list[Tensor]:
        made: list[Tensor] = []
        for shape, strides, dtype in self._stacks:
            made += torch.empty_strided(shape, strides, dtype=dtype, device=device).unbind()
        return [made[position] for position in self._positions]


class StepProgram:
    """A program whose operands are named by their role in a step."""

    def __init__(self, kernels: Kernels, step: Step, uses: Sequence[ElementwiseUse]) -> None:
        self._stages = {use.position: use.stage for use in uses}
        names = [(at, name) for at, stage in self._stages.items() for name in stage.keywords(step.hyper[at])]
        self._numbers = {name: number for number, name in enumerate(names)}
        self.program = Program(kernels, len(names))
        self._operands: dict[tuple[int, int], int] = {}
        self._blanks: dict[tuple[int, int], Blank] = {}
        self.relaid: dict[int, Order] = {}
        """The leaves whose update must first be copied into another memory order."""

    def hyper(self, position: int) -> dict[str, Address]:
        return {name: self.program.number(number) for (at, name), number in self._numbers.items() if at == position}

    def address(self, role: int, index: int, offset: int = 0, blank: Blank | None = None) -> Address:
        if blank:
            self._blanks[role, index] = blank
        return self.program.operand(self._operands.setdefault((role, index), len(self._operands)), offset)

    @cached_property
    def _outputs(self) -> Blanks:
        return Blanks(list(self._blanks.values()))

    def run(self, step: Step, extra: Sequence[Tensor] = ()) -> None:
        if not self.program.launches:
            return
        device = self.program.kernels.device
        keywords = {at: stage.keywords(step.hyper[at]) for at, stage in self._stages.items()}
        numbers = [keywords[at][name] for at, name in self._numbers]
        numbers = [as_tensor(x, torch.float32, device) if isinstance(x, Tensor) else x for x in numbers]
        updates = list(step.updates)
        for index, order in self.relaid.items():
            updates[index] = dense_copy(step.update_of(step.plan.leaves[index]), order)
        scales = {at: scale.to(torch.float64).contiguous() for at, scale in step.scales.items()}
        new_updates: dict[int, Tensor] = {}
        new_state: dict[int, Tensor] = {}
        pools: list[Any] = [
            updates,
            step.params,
            step.state,
            scales,
            (step.finite, step.live),
            new_updates,
            new_state,
            extra,
        ]
        for (role, index), output in zip(self._blanks, self._outputs.allocate(device), strict=True):
            pools[role][index] = output

        def begin_writing() -> None:
            step.wrote |= step.in_place

        self.program.run([pools[role][index] for role, index in self._operands], numbers, begin_writing)
        for index, update in new_updates.items():
            step.updates[index] = update
        for slot, value in new_state.items():
            step.state[slot] = value
        if step.in_place:  # so that autograd notices if it still needs the old values
            increment_version([pools[role][index] for role, index in self._operands if role in (PARAM, STATE)])
