"""A `Program` for the CPU, which repeats for the samples of a vmap."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...cache import addresses_of
from ...kernels.pointwise.kernel import ARENA, NOTHING, Address, Pointwise
from ...kernels.program import Program
from ..vmap import VmapBatch, sample_bytes
from .passes import Loop, elementwise_kernel

CPU = torch.device("cpu")
NO_KERNELS: Any = SimpleNamespace(device=CPU)

OVERFLOWS_CACHE = 1 << 22  # elements


class CpuProgram(Program):
    """Its launches get a table for each sample, and the address of the arena."""

    launches: list[Any]

    def __init__(self, batch: VmapBatch, numbers: int = 0) -> None:
        super().__init__(NO_KERNELS, numbers)
        self.batch = batch
        self._apart = array("q")

    def add_elementwise(self, kernels: Iterable[Pointwise], apart: int = 0, fresh: bool = False) -> None:
        """Kernels with the same statements become one pass. They are `fresh` if they write nothing that they read."""
        alike: dict[tuple[str, ...], list[Sequence[Address]]] = {}
        for kernel in kernels:
            alike.setdefault(tuple(kernel.statements()), []).append(kernel.entries[1:])
        for statements, group in alike.items():
            streams = fresh and self.batch.count * sum(row[0].offset for row in group) >= OVERFLOWS_CACHE
            self.add_pass(elementwise_kernel(statements, streams), group, apart)

    def add_pass(self, kernel: int, rows: Sequence[Sequence[Address]], apart: int) -> None:
        """Each row starts with its size. In the arena, the samples lie `apart` by so many bytes."""
        first, sizes = len(self._entries), [row[0].offset for row in rows]
        for start, row in zip(accumulate(sizes, initial=0), rows, strict=False):
            self._entries += [Address(NOTHING, start), *row]
        self._apart.extend(apart * (entry.base == ARENA) for entry in self._entries[first:])
        self.launches.append(Loop(kernel, first, 1 + len(rows[0]), sizes))

    def run(
        self,
        pools: Sequence[Sequence[Tensor]],
        numbers: Sequence[Tensor | float] = (),
        ready: Callable[[], None] | None = None,
        arena: Tensor | None = None,
    ) -> Tensor:
        recipe, batch = self._recipe, self.batch
        arena = torch.empty(self.scratch, dtype=torch.uint8, device=CPU) if arena is None else arena
        given = _as_tensors(numbers) if numbers else ()
        if batch.shape:
            tensors = list(map(batch.stacked, chain(given, *[used.take(pools[pool]) for pool, used in recipe.pools])))
            operands = [array("q", map(Tensor.data_ptr, tensors)).tobytes()]
        else:
            operands = [array("q", map(Tensor.data_ptr, given)).tobytes()]
            operands += [addresses_of(pools[pool], used) for pool, used in recipe.pools]
        addresses = np.frombuffer(b"".join([array("q", (0, arena.data_ptr())), *operands]), np.int64)
        tables = (addresses.take(recipe.bases) + recipe.offsets)[None]
        if batch.shape:
            strides = np.array([0, 0, *map(sample_bytes, tensors)]).take(recipe.bases)
            tables = tables + np.arange(batch.count)[:, None] * (strides + self._apart)
        if ready:
            ready()
        for launch in self.launches:
            launch(tables, arena.data_ptr())
        return arena


def _as_tensors(numbers: Sequence[Tensor | float]) -> list[Tensor]:
    floats = torch.tensor([x if isinstance(x, float) else 0.0 for x in numbers], dtype=torch.float32, device=CPU)
    return [x if isinstance(x, Tensor) else own for x, own in zip(numbers, floats.unbind(), strict=True)]
