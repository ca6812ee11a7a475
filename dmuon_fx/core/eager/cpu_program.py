"""A `Program` for the CPU, and the members of a vmap that it repeats for."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import _add_batch_dim, _remove_batch_dim
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from ...kernels.cpu.passes import Pass, elementwise_kernel
from ...kernels.program import Program
from ...kernels.rows import ARENA, FIRST_OPERAND, NOTHING, Address, Row
from ..fused.outputs import Blank
from ..modes import member_count
from ..step import Step

CPU = torch.device("cpu")
NO_KERNELS: Any = SimpleNamespace(device=CPU)


@dataclass(frozen=True)
class Members:
    """Those of one vmap. A plain step has an empty `shape`."""

    shape: tuple[int, ...] = ()
    level: int = 0

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def wrap(self, x: Tensor, dimension: int = 0) -> Tensor:
        return _add_batch_dim(x, dimension, self.level) if self.shape else x

    def widen(self, blank: Blank) -> Blank:
        """One tensor for all the members' blanks."""
        order = (0, *(dimension + 1 for dimension in blank.order)) if self.shape else blank.order
        return Blank(torch.Size((*self.shape, *blank.shape)), order, blank.dtype)


def members_of(step: Step) -> Members:
    return Members() if step.plain else Members((member_count(),), retrieve_current_functorch_interpreter().level())


class CpuProgram(Program):
    """Its launches get a table for each member, and the address of the arena."""

    launches: list[Any]

    def __init__(self, members: Members, numbers: int = 0) -> None:
        super().__init__(NO_KERNELS, numbers)
        self.members = members
        self._apart = array("q")

    def add_elementwise(self, rows: Iterable[Row], apart: int = 0) -> None:
        """Rows with the same statements become one pass."""
        alike: dict[tuple[str, ...], list[Sequence[Address]]] = {}
        for row in rows:
            alike.setdefault(tuple(row.statements()), []).append(row.entries[1:])
        for statements, group in alike.items():
            self.add_pass(elementwise_kernel(statements), group, apart)

    def add_pass(self, kernel: int, rows: Sequence[Sequence[Address]], apart: int) -> None:
        """Each row starts with its size. In the arena, the members lie `apart` by so many bytes."""
        first, sizes = len(self._entries), [row[0].offset for row in rows]
        for start, row in zip(accumulate(sizes, initial=0), rows, strict=False):
            self._entries += [Address(NOTHING, start), *row]
        self._apart.extend(apart * (entry.base == ARENA) for entry in self._entries[first:])
        self.launches.append(Pass(kernel, first, 1 + len(rows[0]), sizes))

    def run(
        self,
        pools: Sequence[Sequence[Tensor]],
        numbers: Sequence[Tensor | float] = (),
        ready: Callable[[], None] | None = None,
    ) -> Tensor:
        recipe, members = self._recipe, self.members
        arena = torch.empty(self.scratch, dtype=torch.uint8, device=CPU)
        floats = torch.tensor([x if isinstance(x, float) else 0.0 for x in numbers], dtype=torch.float32, device=CPU)
        tensors = [x if isinstance(x, Tensor) else own for x, own in zip(numbers, floats.unbind(), strict=True)]
        tensors += chain(*[used.take(pools[pool]) for pool, used in recipe.pools])
        if members.shape:  # a tensor that the members share gets a first stride of zero
            tensors = [_remove_batch_dim(x, members.level, members.count, 0) for x in tensors]
        addresses = np.array([0, arena.data_ptr(), *map(Tensor.data_ptr, tensors)])
        if not addresses[FIRST_OPERAND:].all():
            raise RuntimeError("a gradient, parameter or state tensor has no memory: its storage was freed.")
        tables = (addresses.take(recipe.bases) + recipe.offsets)[None]
        if members.shape:
            strides = np.array([0, 0, *(x.stride(0) * x.itemsize for x in tensors)]).take(recipe.bases)
            tables = tables + np.arange(members.count)[:, None] * (strides + self._apart)
        if ready:
            ready()
        for launch in self.launches:
            launch(tables, arena.data_ptr())
        return arena
