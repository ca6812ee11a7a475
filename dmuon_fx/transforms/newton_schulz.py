"""Orthogonalization, as a transform and on one tensor."""

from functools import partial

from torch import Tensor

from ..core.matrices import Matrices, check_matrices
from ..core.orthogonalize import orthogonalize_batch
from ..core.stages import Matrixwise
from ..core.transform import Transform
from ..core.tree import check_tensor
from ..kernels.schedules import HALLEY, ScheduleLike, as_schedule


def orthogonalize(x: Tensor, *, schedule: ScheduleLike = HALLEY) -> Tensor:
    """The approximate polar factor of each matrix in `x`, which is `[..., rows, cols]`, in `x`'s dtype."""
    check_tensor("orthogonalize's", "x", x)
    if x.ndim < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}, but orthogonalize needs [..., rows, cols]. Reshape it.")
    if not x.numel():
        return x.clone()
    return orthogonalize_batch(x.reshape(-1, *x.shape[-2:]), as_schedule(schedule)).reshape(x.shape)


def newton_schulz(*, schedule: ScheduleLike = HALLEY, matrices: Matrices = None) -> Transform:
    """Replace each matrix by its approximate polar factor. `matrices` says how leaves are read as matrices."""
    schedule = as_schedule(schedule)
    fn = partial(orthogonalize_batch, schedule=schedule)
    return Transform((Matrixwise(name="newton_schulz", fn=fn, identity=schedule, matrices=check_matrices(matrices)),))
