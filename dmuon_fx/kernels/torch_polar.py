"""Orthogonalization in differentiable torch operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .polar import polar
from .schedules import Schedule


class TorchProducts:
    def __init__(self, x: Tensor) -> None:
        short, long = x.shape[-2:]
        self.gram_space_pays = 2 * long > 3 * short
        self.identity = torch.eye(short, dtype=x.dtype, device=x.device)

    def gram(self, x: Tensor, scale: float = 1.0, shift: float = 0.0, to_invert: bool = False) -> Tensor:
        return torch.baddbmm(self.identity, x, x.mT, beta=shift, alpha=scale)

    def inverse(self, a: Tensor) -> Tensor:
        w = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(a).L, self.identity, upper=False)
        return w.mT @ w

    def symmetric(
        self,
        scale: float,
        a: Tensor,
        b: Tensor,
        addends: Sequence[tuple[float, Tensor]],
        shift: float = 0.0,
        to_apply: bool = False,
    ) -> Tensor:
        total = shift * self.identity
        for weight, addend in addends:
            total = total.add(addend, alpha=weight)
        return torch.baddbmm(total, a, b, alpha=scale)

    def apply(self, q: Tensor, x: Tensor) -> Tensor:
        return q @ x


def orthogonalize_with_torch(x: Tensor, schedule: Schedule) -> Tensor:
    """`x` is `[batch, rows, cols]` in float32 or float64."""
    tall = x.shape[-2] > x.shape[-1]
    # Dividing by the largest entry first keeps the squares in range. The result does not depend on that divisor.
    peak = x.detach().abs().amax((-2, -1), keepdim=True)
    zero = peak == 0
    x = x / peak.masked_fill(zero, torch.inf)
    x = x * x.square().sum((-2, -1), keepdim=True).masked_fill(zero, 1.0).rsqrt()
    x = x.mT if tall else x
    with torch.autocast(x.device.type, enabled=False):
        x = polar(TorchProducts(x), x, schedule)
    return x.mT if tall else x
