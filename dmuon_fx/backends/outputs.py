"""A program's new tensors. Like ones are allocated together, and cut apart after the launch, while the device works."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

Order = tuple[int, ...]


class Blank(NamedTuple):
    """A tensor to allocate."""

    shape: torch.Size
    order: Order
    dtype: torch.dtype


class _Stack:
    def __init__(self, number: int, blank: Blank) -> None:
        self.number, self.blank = number, blank
        self.places: dict[int, int] = {}
        self.apart = -(-blank.shape.numel() // 8) * 8  # keeps each on a 16-byte boundary
        self._strides = torch.empty_permuted(blank.shape, blank.order, device="meta").stride()

    def maker(self, device: torch.device) -> Callable[[], Tensor]:
        shape, strides = tuple(self.blank.shape), self._strides
        if len(self.places) > 1:
            shape, strides = (len(self.places), *shape), (self.apart, *strides)
        return partial(torch.empty_strided, shape, strides, dtype=self.blank.dtype, device=device)


class Outputs:
    """Each is bound for `lists[role][index]`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stacks: dict[tuple[int, Blank], _Stack] = {}

    def place(self, role: int, index: int, blank: Blank) -> tuple[int, int]:
        """Which of the allocations holds it, and at which byte."""
        if (role, blank) not in self._stacks:
            self._stacks[role, blank] = _Stack(len(self._stacks), blank)
        stack = self._stacks[role, blank]
        return stack.number, stack.places.setdefault(index, len(stack.places)) * stack.apart * blank.dtype.itemsize

    def placeholders(self) -> list[Tensor]:
        return [stack.maker(torch.device("meta"))() for stack in self._stacks.values()]

    def allocate(self) -> list[Tensor]:
        """Once everything has its place."""
        return [make() for make in self._makers]

    @cached_property
    def _makers(self) -> list[Callable[[], Tensor]]:
        return [stack.maker(self._device) for stack in self._stacks.values()]

    def deliver(self, allocations: Sequence[Tensor], lists: Mapping[int, list[Any]]) -> None:
        for ((role, _), stack), whole in zip(self._stacks.items(), allocations, strict=True):
            results = lists[role]
            for index, part in zip(stack.places, whole.unbind() if len(stack.places) > 1 else [whole], strict=True):
                results[index] = part
