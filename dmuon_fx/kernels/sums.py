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
        totals = []
        for own, partials, count in self._parts:
            totals.append(Pointwise.totals(Address(ARENA, 8 * end), partials, len(own), count))
            end += len(own)
        self._program.add_pointwise(totals, stream)
        self._lines, self.finished = slice(first, end), True
        if not np.array_equal(entries, np.arange(math.prod(self._shape))):
            self._index = torch.from_numpy(entries).to(self._program.kernels.device)
            self._shared = len(np.unique(entries)) < len(entries)
        return Address(ARENA, 8 * first), entries

    def result(self, arena: Tensor) -> Tensor:
        sums = arena.view(torch.float64)
        if self._index is None:
            return sums.as_strided(self._shape, self._strides, self._lines.start)
        result = sums.new_zeros(math.prod(self._shape))
        return result.index_put_((self._index,), sums[self._lines], accumulate=self._shared).view(self._shape)
