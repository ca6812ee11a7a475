"""Batched products of fp16 operands, with float32 sums."""

import torch
from torch import Tensor

# Tensor cores truncate as they accumulate, so a sum that will be inverted is rounded after this many terms.
_FLUSH = 256
_LOW_GAIN = 2048.0  # keeps a lo part out of fp16's subnormals


def product(a: Tensor, b: Tensor, flush: bool = False) -> Tensor:
    return add_product(a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32), a, b, flush=flush)


def add_product(
    total: Tensor, a: Tensor, b: Tensor, beta: float = 0.0, alpha: float = 1.0, flush: bool = False
) -> Tensor:
    """`total = beta·total + alpha·AB`."""
    for left, right in zip(a.split(_FLUSH, -1), b.split(_FLUSH, -2), strict=True) if flush else [(a, b)]:
        if total.is_cpu:  # it has no mixed product; the tests check the rounding there
            total.baddbmm_(left.float(), right.float(), beta=beta, alpha=alpha)
        else:
            torch.baddbmm(total, left, right, out_dtype=torch.float32, beta=beta, alpha=alpha, out=total)
        beta = 1.0
    return total


def split_product(a: Tensor, b: Tensor, flush: bool = False) -> Tensor:
    """`AB` of float32 operands, from their hi and lo parts."""
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    cross = add_product(product(a_low, b_high), a_high, b_low, beta=1.0)
    return add_product(cross, a_high, b_high, beta=1 / _LOW_GAIN, flush=flush)


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    high = x.half()
    return high, torch.mul(x - high, _LOW_GAIN, out=torch.empty_like(high))
