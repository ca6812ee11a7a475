"""Orthogonalization in torch operations on 16-bit tensor cores, for large matrices that nothing differentiates.

Operands are fp16 and sums are float32. The safeguards are those of the kernels; docs/method.md gives their reasons.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...polar import Schedule, polar

# Fewer rows than this cannot average fp16's rounding errors away.
SHORTEST_SIDE = 641
# Tensor cores truncate as they accumulate, so a sum that will be inverted is rounded after this many terms.
_FLUSH = 256
# The vendor's batched Cholesky is slower than a loop until there is a matrix for about this many rows.
_ROWS_FOR_A_BATCH = 200
# Triangles up to this side go to the vendor's solver, and products from this side on are split into hi and lo parts.
_SOLVED_WHOLE = 128
_SPLIT_FROM = 512
_LOW_GAIN = 2048.0  # keeps a lo part out of fp16's subnormals
_DITHERED_BELOW = 1 / 32  # of the diagonal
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
    result = polar(HalfProducts(exact), start, schedule).values
    return result.mT if tall else result


class HalfProducts:
    """A square is float32 if it is made `to_invert` or `to_apply`, and otherwise fp16."""

    gram_space_pays = True

    def __init__(self, exact: torch.dtype) -> None:
        self.exact = exact

    def gram(self, x: Scaled, scale: float = 1.0, shift: float = 0.0, to_invert: bool = False) -> Tensor:
        values = x.values.half()
        total = _product(values, values.mT, flush=to_invert).mul_(scale * x.factor.square())
        _diagonal(total).add_(shift)
        return total if to_invert else total.half()

    def inverse(self, a: Tensor) -> Tensor:
        # The solver wants columns, and the transpose of a symmetric matrix is free.
        groups = a.mT.split(1) if len(a) * _ROWS_FOR_A_BATCH < a.shape[-1] else [a.mT]
        factors = [torch.linalg.cholesky_ex(group).L for group in groups]
        w = _rounded(self._inverted(factors[0] if len(factors) == 1 else torch.cat(factors)))
        return _rounded(_product(w.mT, w))

    def _inverted(self, triangle: Tensor) -> Tensor:
        """By halves, `W₂₁ = -W₂₂ L₂₁ W₁₁`. Both diagonal blocks go on as one batch, so the solver is called once."""
        batch, side, _ = triangle.shape
        if side <= _SOLVED_WHOLE:
            identity = torch.eye(side, dtype=self.exact, device=triangle.device)
            return torch.linalg.solve_triangular(triangle.to(self.exact), identity, upper=False).float()
        if margin := -side % 16:  # tensor cores want halves that are multiples of 8
            triangle = pad(triangle, (0, margin, 0, margin))
            _diagonal(triangle)[:, side:] = 1
        half = (side + margin) // 2
        blocks = torch.cat([triangle[:, :half, :half], triangle[:, half:, half:]])
        w11, w22 = self._inverted(blocks).split(batch)
        w = triangle.new_zeros(triangle.shape)
        w[:, :half, :half], w[:, half:, half:] = w11, w22
        torch.neg(self._exact_product(w22, self._exact_product(triangle[:, half:, :half], w11)), out=w[:, half:, :half])
        return w[:, :side, :side]

    def _exact_product(self, a: Tensor, b: Tensor) -> Tensor:
        if a.shape[-1] < _SPLIT_FROM:
            return torch.bmm(a.to(self.exact), b.to(self.exact)).float()
        (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
        cross = _add_product(_product(a_low, b_high), a_high, b_low, beta=1.0)
        return _add_product(cross, a_high, b_high, beta=1 / _LOW_GAIN)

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
        q, values = _rounded(q, x.factor), x.values.half()
        result = _product(q, values) if values.stride(-1) == 1 else _product(values.mT, q.mT).mT
        return Scaled(result, torch.ones_like(x.factor))


def _rounded(square: Tensor, factor: Tensor | float = 1.0) -> Tensor:
    """`square · factor` in fp16, rounded so that it still cancels a spike in `X`.

    A spike over many rows makes many small entries, which are dithered so that equal ones do not all err the same way.
    One in a few rows makes a few large entries, which noise would harm. Each row is stretched to an exact diagonal.
    """
    phases = torch.arange(square.shape[-1], dtype=square.dtype, device=square.device).mul_(_GOLDEN_RATIO).frac_()
    limit = _diagonal(square).abs().amax(-1)[:, None, None] * _DITHERED_BELOW
    square = square.addcmul(square.clamp(-limit, limit), phases.sub_(0.5), value=2**-10)
    diagonal = _diagonal(square)[:, :, None]
    rounded = (diagonal * factor).half()
    stretch = torch.where(rounded == 0, factor, rounded / diagonal)
    return torch.mul(square, stretch, out=square.new_empty(square.shape, dtype=torch.float16))


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    high = x.half()
    return high, torch.mul(x - high, _LOW_GAIN, out=torch.empty_like(high))


def _product(a: Tensor, b: Tensor, flush: bool = False) -> Tensor:
    """`AB` in float32."""
    depth = _FLUSH if flush else a.shape[-1]
    total = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32)
    for n, (left, right) in enumerate(zip(a.split(depth, -1), b.split(depth, -2), strict=True)):
        _add_product(total, left, right, beta=float(n > 0))
    return total


def _add_product(total: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1.0) -> Tensor:
    if total.is_cpu:  # it has no mixed product; the tests check the rounding there
        return total.baddbmm_(a.float(), b.float(), beta=beta, alpha=alpha)
    return torch.baddbmm(total, a, b, out_dtype=torch.float32, beta=beta, alpha=alpha, out=total)
