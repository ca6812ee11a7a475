"""Which of a step's tensors a program touches, so that later steps can hand it theirs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...kernels.product import Kernels
from ...kernels.program import Program
from ...kernels.rows import Address
from ..hyper import Scalar, as_tensor
from ..plan import ElementwiseUse
from ..step import Step

UPDATE, PARAM, STATE, SCALE, GATE, EXTRA, _STACK, NEW_UPDATE, NEW_STATE = range(9)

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


class Stack:
    """Like outputs, allocated together. They are cut apart only after the launch, while the device is busy."""

    def __init__(self, blank: Blank) -> None:
        self.blank = blank
        self.places: dict[int, int] = {}
        self._strides = torch.empty_permuted(blank.shape, blank.order, device="meta").stride()
        self._apart = -(-blank.shape.numel() // 8) * 8  # keeps each on a 16-byte boundary

    def offset(self, index: int) -> int:
        return self.places.setdefault(index, len(self.places)) * self._apart * self.blank.dtype.itemsize

    def allocate(self, device: torch.device) -> Tensor:
        shape, strides = (len(self.places), *self.blank.shape), (self._apart, *self._strides)
        return torch.empty_strided(shape, strides, dtype=self.blank.dtype, device=device)


class Target(Protocol):
    """What a run is lowered into."""

    def relay(self, index: int, order: Order) -> None:
        """Has this leaf's update copied into another memory order first."""

    def hyper(self, position: int) -> dict[str, Address]: ...

    def address(self, role: int, index: int, offset: int = 0, blank: Blank | None = None) -> Address: ...


class StepProgram:
    """A program whose operands are named by their role in a step."""

    def __init__(self, kernels: Kernels, step: Step, uses: Sequence[ElementwiseUse]) -> None:
        self._stages = {use.position: use.stage for use in uses}
        names = [(at, name) for at, keywords in self.keywords(step).items() for name in keywords]
        self._numbers = {name: number for number, name in enumerate(names)}
        self.program = Program(kernels, len(names))
        self._operands: dict[tuple[int, int], int] = {}
        self._stacks: dict[tuple[int, Blank], tuple[int, Stack]] = {}
        self.relaid: dict[int, Order] = {}

    def keywords(self, step: Step) -> dict[int, Mapping[str, Scalar]]:
        return {at: stage.keywords(step.hyper[at]) for at, stage in self._stages.items()}

    def relay(self, index: int, order: Order) -> None:
        self.relaid[index] = order

    def hyper(self, position: int) -> dict[str, Address]:
        return {name: self.program.number(number) for (at, name), number in self._numbers.items() if at == position}

    def address(self, role: int, index: int, offset: int = 0, blank: Blank | None = None) -> Address:
        if blank:
            if (role, blank) not in self._stacks:
                self._stacks[role, blank] = (len(self._stacks), Stack(blank))
            number, stack = self._stacks[role, blank]
            role, index, offset = _STACK, number, offset + stack.offset(index)
        return self.program.operand(self._operands.setdefault((role, index), len(self._operands)), offset)

    @cached_property
    def _written(self) -> list[int]:
        return [i for i, (role, _) in enumerate(self._operands) if role in (PARAM, STATE)]

    def run(self, step: Step, extra: Sequence[Tensor] = ()) -> None:
        if not self.program.launches:
            return
        device = self.program.kernels.device
        keywords = self.keywords(step)
        numbers = [keywords[at][name] for at, name in self._numbers]
        numbers = [x if isinstance(x, float) else as_tensor(x, torch.float32, device) for x in numbers]
        updates = list(step.updates)
        for index, order in self.relaid.items():
            updates[index] = dense_copy(step.update_of(step.plan.leaves[index]), order)
        scales = {at: scale.double().contiguous() for at, scale in step.scales.items()}
        stacks = [stack.allocate(device) for _, stack in self._stacks.values()]
        pools: Any = (updates, step.params, step.state, scales, (step.finite, step.live), extra, stacks)
        tensors = [pools[role][index] for role, index in self._operands]

        def begin_writing() -> None:
            step.wrote |= step.in_place

        self.program.run(tensors, numbers, begin_writing)
        for (role, _), (number, stack) in self._stacks.items():
            results: list[Any] = step.updates if role == NEW_UPDATE else step.state
            for index, output in zip(stack.places, stacks[number].unbind(), strict=True):
                results[index] = output
        if step.in_place:  # so that autograd notices if it still needs the old values
            increment_version([tensors[i] for i in self._written])
