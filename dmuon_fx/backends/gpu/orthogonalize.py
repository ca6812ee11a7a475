"""`orthogonalize` on the kernels."""

from functools import lru_cache

import torch
from torch import Tensor

from ...kernels.buckets import Job, add_jobs
from ...kernels.program import Program
from ...kernels.syrk.product import Kernels
from ...polar import Schedule
from ...settings import current_workspace_limit


def orthogonalize_with_kernels(kernels: Kernels, x: Tensor, schedule: Schedule) -> Tensor:
    """`[batch, rows, cols]` in 32 bits or fewer, to the same shape and dtype."""
    x = x.contiguous()
    out = torch.empty_like(x)
    _program(kernels, x.shape, x.dtype, schedule, current_workspace_limit()).run([(x, out)])
    return out


@lru_cache(128)
def _program(kernels: Kernels, shape: torch.Size, dtype: torch.dtype, schedule: Schedule, limit: int) -> Program:
    program, (count, rows, cols) = Program(kernels), shape
    size = rows * cols * dtype.itemsize
    job = Job(
        schedule,
        count,
        (rows, cols),
        read=lambda kernel, matrix: kernel.load(program.operand(0, matrix * size), dtype),
        write=lambda kernel, matrix, value: kernel.store(program.operand(1, matrix * size), dtype, value),
    )
    add_jobs(program, [job], limit)
    return program
