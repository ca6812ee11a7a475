"""The inverse of a Cholesky factor, for a batch of large matrices, with nearly all its work in batched products.

The vendor's solver takes about as long for the factor alone, so it gets only the blocks on the diagonal.
"""

import torch
from torch import Tensor

from ...modes import rounds_float32
from .half import split_product

_PANEL = 128
_LEAST_BATCH = 9  # torch solves a smaller batch matrix by matrix, which takes several times as long
# From this side on, three products on tensor cores and their splitting take less time than one in float32.
_SPLIT_FROM = 1024


def inverse_factor(a: Tensor) -> Tensor:
    """`L⁻¹`, where `LLᵀ = A`, in float32."""
    w = torch.zeros_like(a)
    for j in range(0, a.shape[-1], _PANEL):
        own, below = slice(j, j + _PANEL), slice(j + _PANEL, None)
        panel = a[:, j:, own] - _product(w[:, j:, :j], w[:, own, :j].mT, flush=True) if j else a[:, :, own]
        w[:, own, own] = _inverse_block(panel[:, :_PANEL])
        if j + _PANEL < a.shape[-1]:
            w[:, below, own] = _product(panel[:, _PANEL:], w[:, own, own].mT)
    _invert_(w)
    return w


def _inverse_block(a: Tensor) -> Tensor:
    factor = torch.linalg.cholesky_ex(a).L.to(torch.float64 if rounds_float32(a.device.type) else a.dtype)
    identity = torch.eye(a.shape[-1], dtype=factor.dtype, device=a.device)
    factor = factor.repeat(-(-_LEAST_BATCH // len(a)), 1, 1) if 2 < len(a) < _LEAST_BATCH else factor
    return torch.linalg.solve_triangular(factor, identity, upper=False)[: len(a)]


def _invert_(w: Tensor) -> None:
    """Of a triangle whose diagonal blocks are inverted already. By halves, `W₂₁ = -W₂₂ L₂₁ W₁₁`."""
    if (side := w.shape[-1]) > _PANEL:
        half = -(-side // (2 * _PANEL)) * _PANEL
        first, corner, second = w[:, :half, :half], w[:, half:, :half], w[:, half:, half:]
        _invert_(first)
        _invert_(second)
        torch.neg(_product(second, _product(corner, first)), out=corner)


def _product(a: Tensor, b: Tensor, flush: bool = False) -> Tensor:
    if min(*a.shape[1:], b.shape[-1]) >= _SPLIT_FROM or rounds_float32(a.device.type):
        return split_product(a, b, flush)
    return torch.bmm(a, b)
