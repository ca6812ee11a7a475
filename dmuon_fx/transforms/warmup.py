"""Learning-rate schedules for functional loops: a linear warm-up from zero, then a decay."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..devices import has_float64
from ..plan.hyper import Scalar, check_hyper


def warmup_cosine(
    peak: Scalar, warmup_steps: int, total_steps: int, *, end: Scalar = 0.0
) -> Callable[[Tensor], Tensor]:
    """From 0 at step 0 up to `peak` at `warmup_steps`, then half a cosine to `end` at `total_steps` and after."""
    return _schedule(_cosine, peak, warmup_steps, total_steps, end)


def warmup_linear(
    peak: Scalar, warmup_steps: int, total_steps: int, *, end: Scalar = 0.0
) -> Callable[[Tensor], Tensor]:
    """From 0 at step 0 up to `peak` at `warmup_steps`, then a straight line to `end` at `total_steps` and after."""
    return _schedule(_linear, peak, warmup_steps, total_steps, end)


def _cosine(left: Tensor) -> Tensor:
    return torch.sin(left * (math.pi / 2)).square()


def _linear(left: Tensor) -> Tensor:
    return left


def _schedule(
    decay: Callable[[Tensor], Tensor], peak: Scalar, warmup_steps: int, total_steps: int, end: Scalar
) -> Callable[[Tensor], Tensor]:
    for name, value in (("peak", peak), ("end", end)):
        if callable(check_hyper(name, value, 0, below=math.inf)):
            raise TypeError(f"{name} is a function. Pass a number or a 0-d tensor.")
    if not 0 <= warmup_steps < total_steps:
        raise ValueError(
            f"warmup_steps is {warmup_steps} and total_steps is {total_steps}. "
            "The total includes the warm-up, so pass 0 <= warmup_steps < total_steps."
        )
    return partial(_value, decay, peak, warmup_steps, total_steps, end)  # unlike a closure, it can be pickled


def _value(
    decay: Callable[[Tensor], Tensor], peak: Scalar, warmup_steps: int, total_steps: int, end: Scalar, step: Tensor
) -> Tensor:
    step = torch.as_tensor(step)
    step = step.double() if has_float64(step.device) else step.float()
    left = ((total_steps - step) / (total_steps - warmup_steps)).clamp_min(0)
    return torch.where(step < warmup_steps, step * (peak / max(warmup_steps, 1)), decay(left) * (peak - end) + end)
