"""Muon (Jordan et al., 2024), for matrices alone and for a whole model."""

import torch

from ..plan.hyper import Hyper
from ..plan.matrices import Matrices
from ..plan.stages import Labels
from ..polar import HALLEY, ScheduleLike
from ..runtime.transform import Transform
from .adamw import adamw_update
from .cautious import add_cautious_decay
from .clip import skip_nonfinite
from .combine import chain, partition
from .labels import muon_labels, with_matrices
from .momentum import momentum as momentum_stage
from .newton_schulz import newton_schulz
from .normuon import normalize_rows
from .scaling import add_decayed_weights, scale_by_lr, scale_by_shape


def muon_update(
    lr: Hyper,
    *,
    momentum: Hyper = 0.95,
    nesterov: bool = True,
    normuon_beta: Hyper | None = None,
    weight_decay: Hyper = 0.0,
    cautious_decay: bool = False,
    scale: str | None = "match_rms_adamw",
    schedule: ScheduleLike = HALLEY,
    matrices: Matrices = None,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`-lr (scale · NS(momentum) + weight_decay · param)`, for a tree of matrices. `normuon_beta` makes it NorMuon."""
    decay = add_cautious_decay if cautious_decay else add_decayed_weights
    return chain(
        momentum_stage(momentum, nesterov=nesterov, state_dtype=state_dtype),
        newton_schulz(schedule=schedule, matrices=matrices),
        chain() if normuon_beta is None else normalize_rows(normuon_beta),
        scale_by_shape(scale),
        decay(weight_decay),
        scale_by_lr(lr),
    )


def muon(
    lr: Hyper,
    *,
    adamw_lr: Hyper | None = None,
    weight_decay: Hyper = 0.0,
    cautious_decay: bool = False,
    labels: Labels = muon_labels,
    momentum: Hyper = 0.95,
    nesterov: bool = True,
    normuon_beta: Hyper | None = None,
    scale: str | None = "match_rms_adamw",
    schedule: ScheduleLike = HALLEY,
    matrices: Matrices = None,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """The whole-model recipe: `muon_update` for leaves labelled `"muon"`, `adamw_update` for `"adamw"`.

    `adamw_lr` defaults to `lr`. Vectors and scalars get no weight decay. Includes `skip_nonfinite()`.
    """
    hidden = muon_update(
        lr,
        momentum=momentum,
        nesterov=nesterov,
        normuon_beta=normuon_beta,
        weight_decay=weight_decay,
        cautious_decay=cautious_decay,
        scale=scale,
        schedule=schedule,
        matrices=matrices,
        state_dtype=state_dtype,
    )
    rest = adamw_update(
        lr if adamw_lr is None else adamw_lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        cautious_decay=cautious_decay,
        decay_vectors=False,
        state_dtype=state_dtype,
    )
    return chain(skip_nonfinite(), partition({"muon": hidden, "adamw": rest}, with_matrices(labels, matrices)))
