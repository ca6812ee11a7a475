"""NorMuon's step after orthogonalization (Li et al., arXiv 2510.05491), rescaled as in the authors' code."""

import math

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.matrices import Matrices
from ..plan.stages import Sums, Tensors
from ..runtime.transform import Transform
from .custom import reduction, squares


def _normalize(sums: Sums, state: Tensors, beta: Tensor, eps: Tensor) -> tuple[Tensors, Tensors]:
    rows = sums["squares"]
    v = torch.lerp(rows / sums.size, state["v"], beta)
    # The ones stand in where a row, or a whole matrix, is zero: any scale will do, but a root has no derivative there.
    scales = (v.masked_fill(v == 0, 1).sqrt() + eps).reciprocal()
    before, after = sums.matrix_total(rows), sums.matrix_total(rows * scales.square())
    zero = after == 0
    return {"scale": scales * ((before + zero) / (after + zero)).sqrt()}, {"v": v}


def normalize_rows(
    beta: Hyper = 0.95,
    eps: Hyper = 1e-10,
    *,
    long_side: bool = False,
    matrices: Matrices = None,
    name: str = "normalize_rows",
) -> Transform:
    """Divide each row by the root of its running mean square, then give the matrix back its Frobenius norm.

    With `long_side`, wide matrices go by columns. Without `matrices`, leaves are read as the matrixwise stage before
    it read them.
    """
    beta, eps = check_hyper("NorMuon's beta", beta, 0, below=1), check_hyper("eps", eps, 0, below=math.inf)
    return reduction(
        squares,
        _normalize,
        over="long side" if long_side else "row",
        traced=True,
        state=["v"],
        matrices=matrices,
        name=name,
        beta=beta,
        eps=eps,
    )
