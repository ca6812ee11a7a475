"""Stages that set the length of a step by norms: Hyperball, the trust ratio, and a fixed RMS."""

import math

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.matrices import Matrices
from ..plan.stages import LeafView, Sums, Tensors
from ..runtime.transform import Transform
from .custom import reduction, squares

# An update with a smaller norm counts as zero, since the factor that normalizes it could overflow float32.
_SMALLEST_NORM = 1e-30


def _factor(length: Tensor, norm: Tensor) -> Tensor:
    """`length / norm`, or zero for a zero update. The derivatives are finite there too."""
    zero = norm < _SMALLEST_NORM
    return (length / norm.masked_fill(zero, 1)).masked_fill(zero, 0)


def both_squares(update: Tensor, leaf: LeafView) -> Tensors:
    return {"update": update * update, "param": leaf.param * leaf.param}


def _hyperball_terms(update: Tensor, leaf: LeafView) -> Tensors:
    return {**both_squares(update, leaf), "inner": update * leaf.param}


def _hyperball_rule(sums: Sums, state: Tensors, lr: Tensor, zero_rms: Tensor) -> tuple[Tensors, Tensors]:
    first, zero = state["radius"] == 0, sums["param"] == 0
    own = torch.where(zero, zero_rms * (torch.ones_like(sums["param"]) * sums.size).sqrt(), sums.root("param"))
    radius = torch.where(first, own, state["radius"])

    step = _factor(lr * radius, sums.root("update"))
    moved = sums["param"] - step * (2 * sums["inner"] - step * sums["update"])  # ‖param - step · update‖²
    growing = ((first & zero) | (state["growing"] != 0)) & (moved < radius * radius)
    free = growing | (moved <= 0)
    projection = (radius / moved.masked_fill(free, 1).sqrt()).masked_fill(free, 1)
    # The projection is so near 1 that float32 would round off most of its effect, so the 1 is taken away here.
    coefficients = {"of_param": projection - 1, "of_update": -projection * step}
    return coefficients, {"radius": radius, "growing": growing.to(radius.dtype)}


def _hyperball_apply(update: Tensor, leaf: LeafView, of_param: Tensor, of_update: Tensor) -> Tensor:
    return torch.addcmul(of_update * update, of_param, leaf.param)


def hyperball(lr: Hyper, *, zero_rms: Hyper = 0.02, matrices: Matrices = None, name: str = "hyperball") -> Transform:
    """Move each matrix by `lr · R` against its update, then scale it back to the Frobenius norm `R` that it began with.

    It ends a chain, in place of weight decay and `scale_by_lr`. A matrix that begins at zero gets the `R` of an RMS of
    `zero_rms`, and moves freely until it reaches that norm. Without `matrices`, leaves are read as the matrixwise stage
    before it read them.
    """
    return reduction(
        _hyperball_terms,
        _hyperball_rule,
        _hyperball_apply,
        over="matrix",
        matrices=matrices,
        coefficients=["of_param", "of_update"],
        state=["radius", "growing"],
        traced=True,
        final=True,
        name=name,
        lr=check_hyper("lr", lr, 0, below=math.inf),
        zero_rms=check_hyper("zero_rms", zero_rms, _SMALLEST_NORM, below=math.inf),
    )


def _trust_ratio(
    sums: Sums, state: Tensors, min_norm: Tensor, trust_coefficient: Tensor, eps: Tensor
) -> tuple[Tensors, Tensors]:
    param, update = (torch.maximum(sums.root(name), min_norm) for name in ("param", "update"))
    zero = (param == 0) | (update < _SMALLEST_NORM)
    return {"scale": (trust_coefficient * param / (update + eps).masked_fill(zero, 1)).masked_fill(zero, 1)}, {}


def scale_by_trust_ratio(min_norm: Hyper = 0.0, trust_coefficient: Hyper = 1.0, eps: Hyper = 0.0) -> Transform:
    """Multiply each leaf by `trust_coefficient · ‖param‖ / (‖update‖ + eps)`, as LARS and LAMB do.

    Both norms are at least `min_norm`. Where either is zero, the update passes unchanged.
    """
    return reduction(
        both_squares,
        _trust_ratio,
        name="scale_by_trust_ratio",
        min_norm=check_hyper("min_norm", min_norm, 0, below=math.inf),
        trust_coefficient=check_hyper("trust_coefficient", trust_coefficient, 0, below=math.inf),
        eps=check_hyper("eps", eps, 0, below=math.inf),
    )


def _to_rms(sums: Sums, state: Tensors, rms: Tensor) -> tuple[Tensors, Tensors]:
    norm = sums.root("squares")
    return {"scale": _factor(rms * (torch.ones_like(norm) * sums.size).sqrt(), norm)}, {}


def normalize_matrices(rms: Hyper = 0.2, *, matrices: Matrices = None) -> Transform:
    """Scale each matrix to the root mean square `rms`. The default is about that of AdamW's updates.

    A zero matrix stays zero. Without `matrices`, leaves are read as the matrixwise stage before it read them.
    """
    rms = check_hyper("rms", rms, 0, below=math.inf)
    return reduction(
        squares, _to_rms, over="matrix", matrices=matrices, traced=True, name="normalize_matrices", rms=rms
    )
