"""Orthogonalization, as a transform and on one tensor."""

from functools import partial

from torch import Tensor

from ..plan.matrices import Matrices, check_matrices
from ..plan.stages import Matrixwise
from ..polar import HALLEY, ScheduleLike, as_schedule
from ..runtime.checks import check_tensor
from ..runtime.orthogonalize import orthogonalize_batch
from ..runtime.transform import Transform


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
