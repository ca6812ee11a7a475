"""A program's new tensors.

Each has its own version counter, so writing one never breaks a backward pass that needs another. Only small ones
share an allocation, since making one for each would double the time of a step on many small leaves.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import repeat, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch._C._functorch import is_batchedtensor

from ..cache import put

Order = tuple[int, ...]
Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""A shape, its strides and a dtype."""

# The most that results share, and so the most that saving or keeping one of them can waste.
_SHARED_BYTES = 256 << 10


class Blank(NamedTuple):
    """A tensor to allocate."""

    shape: torch.Size
    order: Order
    dtype: torch.dtype


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """Inductor's `empty_strided`, on the current device of this type. It takes half the public one's time."""
    return getattr(guards, f"_empty_strided_{device.type}")  # type: ignore[no-any-return]


class _Stack:
    """Like results in one allocation."""

    def __init__(self, number: int, role: int, blank: Blank) -> None:
        self.number, self.role, self.dtype = number, role, blank.dtype
        self.indices: list[int] = []
        self.shape = tuple(blank.shape)
        self.strides = torch.empty_permuted(blank.shape, blank.order, device="meta").stride()
        self.pitch = -(-max(1, blank.shape.numel()) // 8) * 8  # in elements: keeps each on a 16-byte boundary

    def has_room(self) -> bool:
        return (len(self.indices) + 1) * self.pitch * self.dtype.itemsize <= _SHARED_BYTES

    def allocation(self) -> Allocation:
        if len(self.indices) == 1:
            return self.shape, self.strides, self.dtype
        return (len(self.indices), *self.shape), (self.pitch, *self.strides), self.dtype

    def split(self, whole: Tensor) -> Iterable[Tensor]:
        if is_batchedtensor(whole):
            return whole.unbind()
        offsets = range(0, len(self.indices) * self.pitch, self.pitch)
        cut = guards._reinterpret_tensor  # type: ignore[attr-defined]  # shares the storage, but is no view
        return map(cut, repeat(whole), repeat(self.shape), repeat(self.strides), offsets)


class Outputs:
    """Each is bound for `lists[role][index]`."""

    def __init__(self, device: torch.device) -> None:
        self._empty, self._device_index = allocator(device), device.index if device.type == "cuda" else -1
        self._stacks: list[_Stack] = []
        self._newest: dict[tuple[int, Blank], _Stack] = {}
        self._places: dict[tuple[int, int, Blank], tuple[int, int]] = {}

    def place(self, role: int, index: int, blank: Blank) -> tuple[int, int]:
        """Which of the allocations holds it, and at which byte."""
        if (role, index, blank) not in self._places:
            stack = self._newest.get((role, blank))
            if stack is None or not stack.has_room():
                stack = self._newest[role, blank] = _Stack(len(self._stacks), role, blank)
                self._stacks.append(stack)
            self._places[role, index, blank] = stack.number, len(stack.indices) * stack.pitch * blank.dtype.itemsize
            stack.indices.append(index)
        return self._places[role, index, blank]

    @cached_property
    def _allocations(self) -> list[Allocation]:
        return [stack.allocation() for stack in self._stacks]

    def placeholders(self) -> list[Tensor]:
        return [torch.empty_strided(*layout, dtype=dtype, device="meta") for *layout, dtype in self._allocations]

    def allocate(self) -> list[Tensor]:
        """Once everything has its place."""
        if not self._stacks:
            return []
        with torch.cuda.device(self._device_index):
            return list(starmap(self._empty, self._allocations))

    def deliver(self, allocations: Sequence[Tensor], lists: Mapping[int, list[Any]]) -> None:
        """It comes after the launch, so that the device works meanwhile."""
        for stack, whole in zip(self._stacks, allocations, strict=True):
            if len(stack.indices) == 1:
                lists[stack.role][stack.indices[0]] = whole
            else:
                put(lists[stack.role], stack.indices, stack.split(whole))
