"""A vmap's batch, for backends that run a program once for each sample."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._C._functorch import _add_batch_dim, _remove_batch_dim
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from ..modes import vmap_size
from .outputs import Blank, Order
from .step import Step


@dataclass(frozen=True)
class VmapBatch:
    """A plain step has an empty `shape`."""

    shape: tuple[int, ...] = ()
    level: int = 0

    @classmethod
    def of(cls, step: Step) -> "VmapBatch":
        return cls() if step.plain else cls((vmap_size(),), retrieve_current_functorch_interpreter().level())

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def stacked(self, x: Tensor) -> Tensor:
        """A view of all the samples' `x`. If they share it, its first stride is zero."""
        return _remove_batch_dim(x, self.level, self.count, 0) if self.shape else x

    def wrap(self, x: Tensor, dimension: int = 0) -> Tensor:
        return _add_batch_dim(x, dimension, self.level) if self.shape else x

    def in_front_of(self, order: Order) -> Order:
        return (0, *(dimension + 1 for dimension in order)) if self.shape else order

    def widen(self, blank: Blank) -> Blank:
        """One tensor for all the samples' blanks."""
        return Blank(torch.Size((*self.shape, *blank.shape)), self.in_front_of(blank.order), blank.dtype)


def sample_bytes(stacked: Tensor) -> int:
    """From one sample to the next."""
    return stacked.stride(0) * stacked.itemsize
