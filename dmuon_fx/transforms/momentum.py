"""Heavy-ball and Nesterov momentum."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..core.hyper import Hyper, check_hyper
from ..core.stages import LeafView
from ..core.transform import Transform
from .custom import elementwise


def _momentum(
    update: Tensor, state: Mapping[str, Tensor], leaf: LeafView, momentum: Tensor, nesterov: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    m = torch.addcmul(update, momentum, state["m"])
    return torch.addcmul(update, momentum, m) if nesterov else m, {"m": m}


def momentum(
    momentum: Hyper = 0.95, *, nesterov: bool = True, state_dtype: torch.dtype | None = None, name: str = "momentum"
) -> Transform:
    """`m = βm + g`; the update is `g + βm` with `nesterov`, and `m` without."""
    beta = check_hyper("momentum", momentum, 0, below=1)
    state = {"m": check_state_dtype(state_dtype)}
    return elementwise(_momentum, state=state, name=name, momentum=beta, nesterov=bool(nesterov))


def check_state_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype not in (None, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"state_dtype is {dtype}. Use torch.bfloat16, torch.float32 or torch.float64.")
    return dtype
