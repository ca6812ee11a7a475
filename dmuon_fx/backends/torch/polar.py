"""Orthogonalization in torch operations."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...devices import has_float64
from ...modes import rounds_float32
from ...polar import Schedule, polar
from .tensor_cores import orthogonalize_on_tensor_cores, suits_tensor_cores

# Rows in a block of a symmetric product on the CPU, and the entries that go through the algorithm together.
_BLOCK = 128
_CACHED = 1 << 20
# The most terms in one part of a long sum, and about how many entries the parts' results may take at a time.
_DEEPEST_PART = 256
_PART_ENTRIES = 1 << 26


class _Inverse(torch.autograd.Function):
    """Of a positive definite matrix. Its backward pass takes two products, where autograd's also takes three solves."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, identity: Tensor) -> Tensor:
        w = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(a).L, identity, upper=False)
        return torch.bmm(w.mT, w)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        (inverse,) = ctx.saved_tensors
        return -torch.bmm(torch.bmm(inverse, cotangent), inverse), None


class TorchProducts:
    """Differentiable products, each in as few operations as torch allows. If `may_widen`, long sums use float64."""

    def __init__(self, x: Tensor, may_widen: bool) -> None:
        self.may_widen = may_widen
        short, long = x.shape[-2:]
        self.gram_space_pays = 2 * long > 3 * short
        self.identity = torch.eye(short, dtype=x.dtype, device=x.device)

    def gram(self, x: Tensor, scale: float = 1.0, shift: float = 0.0, to_invert: bool = False) -> Tensor:
        # Rounding adds up along a long sum, and the inverse magnifies it. A CPU's BLAS sums by blocks, except on thin
        # matrices; a GPU's may take the whole side in one run.
        careful = x.shape[-1] > 8 * x.shape[-2] or (to_invert and not x.is_cpu)
        if careful and not self.may_widen and x.dtype != torch.float64:
            return scale * _gram_in_parts(x) + shift * self.identity
        wide = x.double() if careful else x
        return self.add_product(1.0, shift * self.identity.to(wide.dtype), scale, wide, wide.mT).to(x.dtype)

    def inverse(self, a: Tensor) -> Tensor:
        return _Inverse.forward(a, self.identity)

    def symmetric(
        self,
        scale: float,
        a: Tensor,
        b: Tensor,
        addends: Sequence[tuple[float, Tensor]],
        shift: float = 0.0,
        to_apply: bool = False,
    ) -> Tensor:
        if len(addends) == 1 and not shift:
            return self.add_product(*addends[0], scale, a, b)
        total = shift * self.identity  # not as an `alpha` or `beta`: on a constant, those crash a compiled jvp
        for weight, addend in addends:
            total = total.add(addend, alpha=weight)
        return self.add_product(1.0, total, scale, a, b)

    def add_product(self, weight: float, addend: Tensor, scale: float, a: Tensor, b: Tensor) -> Tensor:
        return torch.baddbmm(addend, a, b, beta=weight, alpha=scale)

    def apply(self, q: Tensor, x: Tensor) -> Tensor:
        """Keeps `x`'s layout, so that a tall matrix is never transposed in memory."""
        return torch.bmm(q, x) if x.stride(-1) == 1 else torch.bmm(x.mT, q.mT).mT


class ReverseProducts(TorchProducts):
    """For reverse mode alone: torch drops a custom function's second derivative in a nested `jvp`."""

    def inverse(self, a: Tensor) -> Tensor:
        return _Inverse.apply(a, self.identity)


class TriangleProducts(TorchProducts):
    """Computes the blocks of one triangle, in place: little over half the work, for plain CPU tensors."""

    def inverse(self, a: Tensor) -> Tensor:
        # LAPACK wants columns, and the transpose of a symmetric matrix is free.
        return torch.cholesky_inverse(torch.linalg.cholesky_ex(a.mT).L).mT

    def add_product(self, weight: float, addend: Tensor, scale: float, a: Tensor, b: Tensor) -> Tensor:
        batch, size, _ = a.shape
        result = addend.expand(batch, size, size).clone(memory_format=torch.contiguous_format)
        for start in range(0, size, _BLOCK):
            rows, cols = slice(start, start + _BLOCK), slice(start + _BLOCK)
            result[:, rows, cols].baddbmm_(a[:, rows], b[:, :, cols], beta=weight, alpha=scale)
            result[:, :start, rows] = result[:, rows, :start].mT
        return result


def _gram_in_parts(x: Tensor) -> Tensor:
    """Split-K: each part of the sum is short, and torch adds the parts up pairwise."""
    batch, short, long = x.shape
    depth = min(max(short // 64 * 32, 32), _DEEPEST_PART)
    parts = (pad(x, (0, -long % depth)) if long % depth else x).mT.unflatten(1, (-1, depth))
    groups = (group.contiguous() for group in parts.split(max(1, _PART_ENTRIES // (batch * short**2)), 1))
    return reduce(torch.add, ((group.mT @ group).sum(1) for group in groups))


def orthogonalize_with_torch(x: Tensor, schedule: Schedule, plain: bool = False, reverse: bool = False) -> Tensor:
    """`[batch, rows, cols]` to the same shape and dtype.

    `plain` says that nothing differentiates or traces this, and `reverse` that only a backward pass does. On an
    accelerator, a plain call on 32 bits or fewer takes no float64, unless a setting such as TF32 rounds float32.
    """
    device = x.device.type
    if device == "meta":
        return torch.empty_like(x)
    if plain and suits_tensor_cores(x.shape, x.dtype, x.device):
        return orthogonalize_on_tensor_cores([x.shape], [x], schedule, x.device)[0]().to(x.dtype)
    # No setting touches float64, and autocast would still reach a backward pass that runs inside it.
    wide = x.dtype == torch.float64 or rounds_float32(device) or (not plain and torch.is_autocast_enabled(device))
    dtype = torch.float64 if wide and has_float64(x.device) else torch.float32
    with torch.autocast(device, enabled=False):
        if not (plain and device == "cpu"):
            products = ReverseProducts if reverse else TorchProducts
            return _orthogonalize(products, x.to(dtype), schedule, not plain and has_float64(x.device)).to(x.dtype)
        products = TriangleProducts if min(x.shape[1:]) > _BLOCK else TorchProducts
        result, count = x.new_empty(x.shape), max(1, _CACHED // x[0].numel())
        for source, target in zip(x.split(count), result.split(count), strict=True):
            target.copy_(_orthogonalize(products, source.to(dtype), schedule, may_widen=True))
        return result


def _orthogonalize(products: type[TorchProducts], x: Tensor, schedule: Schedule, may_widen: bool) -> Tensor:
    # Dividing by the largest entry first keeps the squares in range. The result does not depend on that divisor.
    peak = x.detach().abs().amax((-2, -1), keepdim=True)
    zero = peak == 0
    x = x / peak.masked_fill(zero, torch.inf)
    x = x * ((x * x).sum((-2, -1), keepdim=True) + zero).rsqrt()
    tall = x.shape[-2] > x.shape[-1]
    x = x.mT if tall else x
    x = polar(products(x, may_widen), x, schedule)
    return x.mT if tall else x
