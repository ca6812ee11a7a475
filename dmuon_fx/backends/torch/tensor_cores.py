"""Orthogonalization in torch operations on 16-bit tensor cores, for large matrices that nothing differentiates.

Operands are fp16 and sums are float32. The safeguards are those of the kernels; docs/method.md gives their reasons.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...polar import Schedule, polar

# Fewer rows than this cannot average fp16's rounding errors away.
SHORTEST_SIDE = 641
# Tensor cores truncate as they accumulate, so a sum that will be inverted is rounded after this many terms.
_FLUSH = 512
# Blocks up to this size go to the vendor's Cholesky solver, and products from this size on are split into hi and lo.
_SOLVED_WHOLE = 512
_SPLIT_FROM = 1024
_LOW_GAIN = 2048.0  # keeps a lo part out of fp16's subnormals
_GOLDEN_RATIO = 0.6180339887


class Scaled(NamedTuple):
    """Stands for `values · factor`. The values are fp16, with one float32 factor for each matrix."""

    values: Tensor
    factor: Tensor


def orthogonalize_on_tensor_cores(x: Tensor, schedule: Schedule, exact: torch.dtype = torch.float32) -> Tensor:
    """`[batch, rows, cols]` to float32. `exact` is a dtype whose products no global setting rounds."""
    peak = torch.linalg.vector_norm(x, torch.inf, (-2, -1), keepdim=True).float()
    values = torch.div(x, peak.masked_fill(peak == 0, torch.inf), out=torch.empty_like(x, dtype=torch.float16))
    norm = torch.linalg.vector_norm(values, 2, (-2, -1), keepdim=True, dtype=torch.float32)
    tall = x.shape[-2] > x.shape[-1]
    # The largest value is 1, unless all are zero.
    start = Scaled(values.mT if tall else values, norm.clamp_min(1).reciprocal())
    result = polar(HalfProducts(start.values, exact), start, schedule).values
    return result.mT if tall else result


class HalfProducts:
    """A square is float32 if it is made `to_invert` or `to_apply`, and otherwise fp16."""

    gram_space_pays = True

    def __init__(self, x: Tensor, exact: torch.dtype) -> None:
        self.exact = exact
        phases = torch.arange(x.shape[-2], dtype=torch.float32, device=x.device).mul_(_GOLDEN_RATIO).frac_()
        self.dither = phases.mul_(2**-10).add_(1 - 2**-11)

    def gram(self, x: Scaled, scale: float = 1.0, shift: float = 0.0, to_invert: bool = False) -> Tensor:
        values = x.values.half()
        total = _product(values, values.mT, flush=to_invert).mul_(scale * x.factor.square())
        _diagonal(total).add_(shift)
        return total if to_invert else total.half()

    def inverse(self, a: Tensor) -> Tensor:
        w = torch.zeros_like(a)
        self._inverse_factor(a, w)
        w = self._rounded(w)
        return self._rounded(_product(w.mT, w))

    def _inverse_factor(self, a: Tensor, w: Tensor) -> None:
        """Writes `L⁻¹`, where `LLᵀ = A`, by halves: a vendor's solver is slow on large batches of large matrices."""
        side = a.shape[-1]
        if side <= _SOLVED_WHOLE:
            factor = torch.linalg.cholesky_ex(a.to(self.exact)).L
            identity = torch.eye(side, dtype=self.exact, device=a.device)
            w.copy_(torch.linalg.solve_triangular(factor, identity, upper=False))
            return
        half = side // 128 * 64
        w11, w21, w22 = w[:, :half, :half], w[:, half:, :half], w[:, half:, half:]
        self._inverse_factor(a[:, :half, :half], w11)
        l21 = self._exact_product(a[:, half:, :half], w11.mT)
        self._inverse_factor(a[:, half:, half:] - self._exact_product(l21, l21.mT), w22)
        torch.neg(self._exact_product(w22, self._exact_product(l21, w11)), out=w21)

    def _exact_product(self, a: Tensor, b: Tensor) -> Tensor:
        if a.shape[-1] < _SPLIT_FROM:
            return torch.bmm(a.to(self.exact), b.to(self.exact)).float()
        (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
        total = _add_product(_product(a_low, b_high), a_high, b_low, beta=1 / _LOW_GAIN, alpha=1 / _LOW_GAIN)
        return _product(a_high, b_high, flush=True, total=total)

    def symmetric(
        self,
        scale: float,
        a: Tensor,
        b: Tensor,
        addends: Sequence[tuple[float, Tensor]],
        shift: float = 0.0,
        to_apply: bool = False,
    ) -> Tensor:
        """Takes `BA`, so that `A`, whose rows may be stretched, is the first to meet `X`."""
        if len(addends) == 1 and not shift and not to_apply:
            return torch.baddbmm(addends[0][1], b, a, beta=addends[0][0], alpha=scale)
        total = _add_product(torch.empty_like(a, dtype=torch.float32), b, a, beta=0.0, alpha=scale)
        for weight, addend in addends:
            total.add_(addend, alpha=weight)
        _diagonal(total).add_(shift)
        return total if to_apply else total.half()

    def apply(self, q: Tensor, x: Scaled) -> Scaled:
        """Keeps `x`'s layout, so that a tall matrix is never transposed in memory."""
        q, values = self._rounded(q, x.factor), x.values.half()
        result = _product(q, values) if values.stride(-1) == 1 else _product(values.mT, q.mT).mT
        return Scaled(result, torch.ones_like(x.factor))

    def _rounded(self, square: Tensor, factor: Tensor | None = None) -> Tensor:
        """`square · factor` in fp16, rounded so that it still cancels a spike in `X`. Overwrites `square`.

        Each row is stretched until its diagonal entry is exact, and the rest is dithered by column.
        """
        diagonal = _diagonal(square)
        rounded = (diagonal if factor is None else diagonal * factor[:, 0]).half()
        stretch = torch.where(rounded == 0, 1.0 if factor is None else factor[:, 0], rounded / diagonal)
        square.mul_(stretch[:, :, None])
        result = torch.mul(square, self.dither, out=torch.empty_like(square, dtype=torch.float16))
        _diagonal(result).copy_(rounded)
        return result


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    high = x.half()
    return high, torch.mul(x - high, _LOW_GAIN, out=torch.empty_like(high))


def _product(a: Tensor, b: Tensor, flush: bool = False, total: Tensor | None = None) -> Tensor:
    """`total + AB` in float32, in the place of `total`."""
    depth, beta = _FLUSH if flush else a.shape[-1], float(total is not None)
    if total is None:
        total = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32)
    for left, right in zip(a.split(depth, -1), b.split(depth, -2), strict=True):
        _add_product(total, left, right, beta)
        beta = 1.0
    return total


def _add_product(total: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1.0) -> Tensor:
    if total.is_cpu:  # it has no mixed product; the tests check the rounding there
        return total.baddbmm_(a.float(), b.float(), beta=beta, alpha=alpha)
    return torch.baddbmm(total, a, b, out_dtype=torch.float32, beta=beta, alpha=alpha, out=total)
