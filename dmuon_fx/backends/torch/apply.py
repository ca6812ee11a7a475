"""Adds an update to its parameter. On an accelerator, the decay, the learning rate and the skip share that pass."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..step import Step

# torch's fused SGD gives each thread block 65,536 elements, so a smaller leaf would leave most of a GPU idle.
_FUSED_FROM = 1 << 22


def add_update(step: Step, param: Tensor, update: Tensor, factor: float, decay: float) -> None:
    """`param += factor · (update + decay · param)`, unless the step is skipped."""
    step.wrote = True
    if not (step.plain and _fuses(param) and _fuses(update) and param.dtype == update.dtype):
        param.add_(step.unless_skipped(update.add(param, alpha=decay) if decay else update), alpha=factor)
        return
    votes = {} if step.skip is None else {"found_inf": step.skip}
    torch._fused_sgd_(
        [param],
        [update],
        [],
        lr=-factor,
        weight_decay=decay,
        momentum=0.0,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=False,
        **step.keywords(-1, votes, torch.float32, param.device),
    )
    increment_version(param)


def _fuses(x: Tensor) -> bool:
    is_memory = type(x) in (Tensor, torch.nn.Parameter) and not x.is_neg()
    return x.numel() >= _FUSED_FROM and x.is_cuda and is_memory and x.is_contiguous()
