"""Cautious weight decay (Chen et al., arXiv 2510.12402)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..plan.hyper import Hyper
from ..plan.stages import LeafView
from ..runtime.transform import Transform
from .labels import is_vector
from .scaling import decay_stage


def _cautious_decay(
    update: Tensor, state: Mapping[str, Tensor], leaf: LeafView, weight_decay: Tensor, decay_vectors: bool
) -> tuple[Tensor, Mapping[str, Tensor]]:
    if not decay_vectors and is_vector(leaf.shape):
        return update, state
    # With the sign, the product cannot underflow to zero.
    agrees = torch.sign(update) * leaf.param >= 0
    return torch.where(agrees, torch.addcmul(update, weight_decay, leaf.param), update), state


def add_cautious_decay(weight_decay: Hyper, *, decay_vectors: bool = True) -> Transform:
    """Add `weight_decay · param` only where `update · param ≥ 0`, so that decay never works against the update.

    It stands where `add_decayed_weights` would: before `scale_by_lr`.
    """
    return decay_stage("add_cautious_decay", _cautious_decay, weight_decay, decay_vectors)
