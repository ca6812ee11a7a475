"""Heavy-ball and Nesterov momentum."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from ..plan.hyper import Hyper, check_hyper
from ..plan.stages import LeafView
from ..runtime.transform import Transform
from .custom import elementwise

# Where the gradient is zero, a smaller moment is dropped. It would decay to a subnormal number and stay there, and
# the polar factor, which ignores scale, would go on taking full steps along it.
_IDLE = 1e-8


def _momentum(
    update: Tensor, state: Mapping[str, Tensor], leaf: LeafView, momentum: Tensor, nesterov: bool, stored_as: str | None
) -> tuple[Tensor, dict[str, Tensor]]:
    old = state["m"].detach() if leaf.differentiated else state["m"]
    kept = torch.where(update == 0, old.hardshrink(_IDLE), old)
    if leaf.differentiated:  # the derivative is as if nothing were dropped, since every moment starts at zero
        kept = state["m"] + (kept - old)
    limit = largest(update.dtype, stored_as)
    m = saturate(torch.addcmul(update, momentum, kept), limit, update, leaf)
    direction = hardtanh(torch.addcmul(update, momentum, m), -limit, limit) if nesterov else m
    return direction, {"m": round_unbiased(m, leaf.count) if stored_as == "bfloat16" else m}


def momentum(
    momentum: Hyper = 0.95, *, nesterov: bool = True, state_dtype: torch.dtype | None = None, name: str = "momentum"
) -> Transform:
    """`m = βm + g`; the update is `g + βm` with `nesterov`, and `m` without."""
    beta = check_hyper("momentum", momentum, 0, below=1)
    options = {"nesterov": bool(nesterov), "stored_as": state_dtype_name(state_dtype)}
    return elementwise(_momentum, state={"m": state_dtype}, name=name, momentum=beta, **options)


def saturate(x: Tensor, limit: float, gradient: Tensor, leaf: LeafView) -> Tensor:
    """`x` clamped to `±limit`, so that finite gradients leave finite state. A non-finite gradient still gives NaN."""
    x = hardtanh(x, -limit, limit)  # a clamp whose derivative takes one operation, not five
    # An `alpha` on a constant crashes a compiled jvp in torch 2.11.
    return x + gradient.detach() * 0 if leaf.differentiated else torch.add(x, gradient, alpha=0)


def largest(dtype: torch.dtype, stored_as: str | None) -> float:
    """The largest value of a moment that is computed in `dtype`, and stored in that or another."""
    return min(torch.finfo(dtype).max, torch.finfo(getattr(torch, stored_as) if stored_as else dtype).max)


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


def state_dtype_name(dtype: torch.dtype | None) -> str | None:
    """A rule's constant keywords may be strings, but not dtypes."""
    if dtype not in (None, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"state_dtype is {dtype}. Use torch.bfloat16, torch.float32 or torch.float64.")
    return None if dtype is None else str(dtype).removeprefix("torch.")
