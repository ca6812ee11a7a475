"""Tells whether torch is differentiating, batching or tracing the current call."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_plain(tensors: Iterable[object]) -> bool:
    """Whether work on `tensors` may bypass torch's dispatcher without anything being lost."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return not (torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in tensors))
