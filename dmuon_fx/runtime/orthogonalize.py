"""Chooses how one batch of matrices is orthogonalized."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.torch.polar import orthogonalize_with_torch
from ..modes import carries_derivative, is_only_reverse, is_plain
from ..polar import Schedule, as_schedule
from .compile import compilable
from .dispatch import kernels_for, uses_llvm
from .memory import check_allocated, fallback_reason

# How vmap and the compiler reach plain memory. It has no derivative: under jvp, that would be a silent zero.
torch.library.define("dmuon_fx::orthogonalize", "(Tensor x, float[] quintics, float[]? rational) -> Tensor")


@partial(compilable, static_shapes=False)
def orthogonalize_batch(x: Tensor, schedule: Schedule) -> Tensor:
    """`[batch, rows, cols]` to the same shape and dtype."""
    if is_plain([x]):
        return _on_plain_memory(x, schedule)
    if carries_derivative(x):
        return orthogonalize_with_torch(x, schedule, reverse=is_only_reverse())
    quintics = [coefficient for quintic in schedule.quintics for coefficient in quintic]
    return torch.ops.dmuon_fx.orthogonalize(x.detach(), quintics, schedule.rational)


def _on_plain_memory(x: Tensor, schedule: Schedule) -> Tensor:
    check_allocated("x", x)
    needs_torch = x.dtype == torch.float64 or fallback_reason(x)
    if not needs_torch and uses_llvm(x.device):
        from ..backends.cpu.polar import orthogonalize_on_cpu

        return orthogonalize_on_cpu(x, schedule)
    if needs_torch or not (kernels := kernels_for(x.device)):
        return orthogonalize_with_torch(x, schedule, plain=True)
    from ..backends.gpu.orthogonalize import orthogonalize_with_kernels

    return orthogonalize_with_kernels(kernels, x, schedule)


@torch.library.impl("dmuon_fx::orthogonalize", "default")
def _operator(x: Tensor, quintics: list[float], rational: list[float] | None) -> Tensor:
    steps = as_schedule(quintics[i : i + 3] for i in range(0, len(quintics), 3)).quintics
    return _on_plain_memory(x, Schedule(steps, rational and tuple(rational))).contiguous()  # type: ignore[arg-type]


@torch.library.register_fake("dmuon_fx::orthogonalize")
def _(x: Tensor, *schedule: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.register_vmap("dmuon_fx::orthogonalize")
def _(info: Any, dims: tuple[Any, ...], x: Tensor, *schedule: Any) -> tuple[Tensor, int]:
    x = x.movedim(dims[0], 0)
    return torch.ops.dmuon_fx.orthogonalize(x.flatten(0, 1), *schedule).view(x.shape), 0
