"""Chooses how one batch of matrices is orthogonalized."""

from torch import Tensor

from ..kernels.schedules import Schedule
from ..kernels.torch_polar import orthogonalize_with_torch
from .tree import work_dtype


def orthogonalize_batch(x: Tensor, schedule: Schedule) -> Tensor:
    """`[batch, rows, cols]` to the same shape and dtype."""
    return orthogonalize_with_torch(x.to(work_dtype(x.dtype)), schedule).to(x.dtype)
