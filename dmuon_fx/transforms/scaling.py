"""The parts that turn a direction into a step: shape scale, weight decay and learning rate."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.matrices import Matrices, check_matrices
from ..plan.stages import Elementwise, LeafView
from ..runtime.transform import Transform
from .custom import elementwise
from .labels import is_vector

_State = Mapping[str, Tensor]

_SHAPE_SCALES: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda rows, cols: 0.2 * math.sqrt(max(rows, cols)),  # Liu et al., arXiv 2502.16982
    "original": lambda rows, cols: math.sqrt(max(1, rows / cols)),  # Keller Jordan's Muon
    "spectral": lambda rows, cols: math.sqrt(rows / cols),
}


def _by_shape(update: Tensor, state: _State, leaf: LeafView, scale: str) -> tuple[Tensor, _State]:
    assert leaf.matrix_shape
    return update * _SHAPE_SCALES[scale](*leaf.matrix_shape), state


def scale_by_shape(scale: str | None = "match_rms_adamw", *, matrices: Matrices = None) -> Transform:
    """Multiply each matrix by a function of its rows and columns.

    `"match_rms_adamw"` is `0.2 sqrt(max(rows, cols))`, `"original"` is `sqrt(max(1, rows/cols))`, `"spectral"` is
    `sqrt(rows/cols)`. Without `matrices`, leaves are read as the matrixwise stage before it read them.
    """
    if scale is None:
        return Transform(())
    if scale not in _SHAPE_SCALES:
        raise ValueError(f"scale is {scale!r}. Choose one of {list(_SHAPE_SCALES)}, or None.")
    stage = Elementwise(
        name="scale_by_shape", rule=_by_shape, options={"scale": scale}, matrices=check_matrices(matrices)
    )
    return Transform((stage,))


def _decay(
    update: Tensor, state: _State, leaf: LeafView, weight_decay: Tensor, decay_vectors: bool
) -> tuple[Tensor, _State]:
    if not decay_vectors and is_vector(leaf.shape):
        return update, state
    return torch.addcmul(update, weight_decay, leaf.param), state


def add_decayed_weights(weight_decay: Hyper, *, decay_vectors: bool = True) -> Transform:
    """Add `weight_decay · param`. Without `decay_vectors`, leaves with under two dimensions above 1 are spared."""
    return decay_stage("add_decayed_weights", _decay, weight_decay, decay_vectors)


def decay_stage(
    name: str, rule: Callable[..., tuple[Tensor, _State]], weight_decay: Hyper, decay_vectors: bool
) -> Transform:
    stage = Elementwise(
        name=name,
        rule=rule,
        hyper={"weight_decay": check_hyper("weight_decay", weight_decay, 0, below=math.inf)},
        options={"decay_vectors": decay_vectors},
        idle_at_zero="weight_decay",
    )
    return Transform((stage,))


def _by_lr(update: Tensor, state: _State, leaf: LeafView, lr: Tensor) -> tuple[Tensor, _State]:
    return update * -lr, state


def scale_by_lr(lr: Hyper) -> Transform:
    """Multiply by `-lr`."""
    return elementwise(_by_lr, name="scale_by_lr", lr=check_hyper("lr", lr, 0, below=math.inf))
