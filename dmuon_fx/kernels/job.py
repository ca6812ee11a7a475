"""A request to orthogonalize some matrices, with the pointwise work on either side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..polar import Schedule
from .pointwise.kernel import Pointwise
from .syrk.tiled_polar import padded_shape


@dataclass(frozen=True)
class Job:
    """`count` matrices to orthogonalize, from number `first` on.

    Given a kernel that starts at some matrix, `read(kernel, number)` returns their values, and
    `write(kernel, number, value)` disposes of the result.
    """

    schedule: Schedule
    count: int
    shape: tuple[int, int]
    read: Callable[[Pointwise, int], str]
    write: Callable[[Pointwise, int, str], None]
    first: int = 0
    spare: int = 0
    """Bytes for each matrix that the caller needs beside the results, for work before `write`."""
    context: Any = None

    @property
    def padded(self) -> tuple[int, int]:
        return padded_shape(*self.shape)

    @property
    def stack(self) -> tuple[int, int, bool]:
        """Jobs that agree in this lie in one stack."""
        return *self.padded, self.shape[0] > self.shape[1]

    @property
    def weight(self) -> int:
        """About proportional to one matrix's scratch."""
        short, long = sorted(self.padded)
        return short * (long + short)
