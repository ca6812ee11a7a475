"""NorMuon's step after orthogonalization (Li et al., arXiv 2510.05491), rescaled as in the authors' code."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.matrices import Matrices
from ..runtime.transform import Transform
from .custom import rowwise


def _normalize(
    norms: Tensor, state: Mapping[str, Tensor], cols: int, beta: Tensor, eps: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    squares = norms.square()
    v = torch.lerp(squares / cols, state["v"], beta)
    # The ones stand in where a row, or a whole matrix, is zero: any scale will do, but a root has no derivative there.
    scales = 1 / (v.masked_fill(v == 0, 1).sqrt() + eps)
    before, after = squares.sum(1, keepdim=True), (squares * scales.square()).sum(1, keepdim=True)
    return scales * (before / after.masked_fill(after == 0, 1)).masked_fill(after == 0, 1).sqrt(), {"v": v}


def normalize_rows(
    beta: Hyper = 0.95, eps: Hyper = 1e-10, *, matrices: Matrices = None, name: str = "normalize_rows"
) -> Transform:
    """Divide each row by the root of its running mean square, then give the matrix back its Frobenius norm.

    Without `matrices`, leaves are read as the matrixwise stage before it read them.
    """
    beta, eps = check_hyper("NorMuon's beta", beta, 0, below=1), check_hyper("eps", eps, 0, below=math.inf)
    return rowwise(_normalize, state=["v"], matrices=matrices, name=name, beta=beta, eps=eps)
