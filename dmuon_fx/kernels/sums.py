"""Sums over many tensors in one read, such as the clip's norms.

Each block of a pointwise kernel leaves float64 partial sums, and a second kernel adds those up in a fixed order.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .launch import Stream
from .pointwise.kernel import ARENA, Address, Pointwise
from .program import Program

# One block takes a microsecond for each run of partial sums, so a long line's runs get a block each.
_RUN, _MOST_IN_A_BLOCK = 2048, 8192


class LineSums:
    """The kernels that are given to `add` must be added to the program before `finish` is called."""

    def __init__(self, program: Program, shape: tuple[int, ...], reserve: Callable[[int], int] | None = None) -> None:
        self._program, self._shape, self._reserve = program, shape, reserve or program.reserve
        self._parts: list[tuple[np.ndarray, Address, int]] = []
        self._strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        self._index: Tensor | None = None
        self._lines, self._shared = slice(0), False
        self.finished = False

    def add(self, kernel: Pointwise, factors: Sequence[str], entries: np.ndarray) -> None:
        """`entries` are the places of the kernel's lines in the flattened result."""
        partials = Address(ARENA, self._reserve(8 * kernel.lines * kernel.partials))
        kernel.partial_sums(partials, factors)
        self._parts.append((entries, partials, kernel.partials))

    def finish(self, stream: Stream) -> tuple[Address, np.ndarray]:
        """Returns where the lines' sums will lie, and the entry of each."""
        self._parts.sort(key=lambda part: part[0][0])
        entries = np.concatenate([own for own, _, _ in self._parts])
        first = end = self._reserve(8 * len(entries)) // 8
        early, totals = list[Pointwise](), []
        for own, partials, count in self._parts:
            if len(own) == 1 and count > _MOST_IN_A_BLOCK:
                partials, count = self._shortened(partials, count, early)
            totals.append(Pointwise.totals(Address(ARENA, 8 * end), partials, len(own), count))
            end += len(own)
        self._program.add_pointwise(early, stream)
        self._program.add_pointwise(totals, stream)
        self._lines, self.finished = slice(first, end), True
        if not np.array_equal(entries, np.arange(math.prod(self._shape))):
            self._index = torch.from_numpy(entries).to(self._program.kernels.device)
            self._shared = len(np.unique(entries)) < len(entries)
        return Address(ARENA, 8 * first), entries

    def _shortened(self, partials: Address, count: int, kernels: list[Pointwise]) -> tuple[Address, int]:
        """Adds kernels that leave fewer partial sums in the place of each."""
        out, starts = Address(ARENA, self._reserve(8 * -(-count // _RUN))), range(0, count, _RUN)
        for i, start in enumerate(starts):
            total, run = Address(ARENA, out.offset + 8 * i), Address(ARENA, partials.offset + 8 * start)
            kernels.append(Pointwise.totals(total, run, 1, min(_RUN, count - start)))
        return out, len(starts)

    def result(self, arena: Tensor) -> Tensor:
        sums = arena.view(torch.float64)
        if self._index is None:
            return sums.as_strided(self._shape, self._strides, self._lines.start)
        result = sums.new_zeros(math.prod(self._shape))
        return result.index_put_((self._index,), sums[self._lines], accumulate=self._shared).view(self._shape)
