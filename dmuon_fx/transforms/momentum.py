"""Heavy-ball and Nesterov momentum."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.stages import LeafView
from ..runtime.transform import Transform
from .custom import elementwise


def _momentum(
    update: Tensor, state: Mapping[str, Tensor], leaf: LeafView, momentum: Tensor, nesterov: bool, narrow: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    m = torch.addcmul(update, momentum, state["m"])
    return torch.addcmul(update, momentum, m) if nesterov else m, {"m": round_unbiased(m, leaf.count) if narrow else m}


def momentum(
    momentum: Hyper = 0.95, *, nesterov: bool = True, state_dtype: torch.dtype | None = None, name: str = "momentum"
) -> Transform:
    """`m = βm + g`; the update is `g + βm` with `nesterov`, and `m` without."""
    beta = check_hyper("momentum", momentum, 0, below=1)
    state = {"m": check_state_dtype(state_dtype)}
    narrow = state_dtype == torch.bfloat16
    return elementwise(_momentum, state=state, name=name, momentum=beta, nesterov=bool(nesterov), narrow=narrow)


def round_unbiased(x: Tensor, count: Tensor) -> Tensor:
    """One of the two bfloat16 values around `x`, chosen so that over many steps the errors cancel.

    Rounding to nearest drops any change under half a last place: at β = 0.99 a moment would stall a quarter short of
    its limit, and at 0.999 never decay. The threshold follows the step count, so runs and ranks repeat exactly.
    """
    nearest = x.to(torch.bfloat16).to(x.dtype)
    error = x - nearest
    # 1.25 / 256 of a value is between 0.625 and 1.25 of its last place.
    other = (nearest + torch.sign(error) * nearest.abs() * (1.25 / 256)).to(torch.bfloat16).to(x.dtype)
    # 633 / 1024 is near the golden ratio, whose multiples spread most evenly. Each operation is exact.
    threshold = _fraction(_fraction(count * (1 / 1024)) * 633)
    return torch.where(error.abs() > threshold * (other - nearest).abs(), other, nearest)


def _fraction(x: Tensor) -> Tensor:
    return x - torch.floor(x)


def check_state_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype not in (None, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"state_dtype is {dtype}. Use torch.bfloat16, torch.float32 or torch.float64.")
    return dtype
