"""RMSProp's second moment, which AdaMuon applies after orthogonalization."""

import math

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.stages import LeafView, Tensors
from ..runtime.transform import Transform
from .custom import elementwise
from .momentum import saturate


def _by_rms(
    update: Tensor, state: Tensors, leaf: LeafView, decay: Tensor, eps: Tensor, eps_in_sqrt: bool
) -> tuple[Tensor, Tensors]:
    limits = torch.finfo(update.dtype)
    update = saturate(update, math.sqrt(limits.max) / 2, update, leaf)  # its square must be finite
    v = torch.lerp(update * update, state["v"], decay)
    # The root has no derivative at zero; there, the floor makes it flat.
    root = (v + eps).clamp_min(limits.tiny).sqrt() if eps_in_sqrt else v.clamp_min(limits.tiny).sqrt() + eps
    return update / root, {"v": v}


def scale_by_rms(
    decay: Hyper = 0.9, eps: Hyper = 1e-8, *, eps_in_sqrt: bool = True, name: str = "scale_by_rms"
) -> Transform:
    """Divide by `sqrt(v + eps)`, where `v` is the running mean square, with no bias correction.

    Without `eps_in_sqrt`, divide by `sqrt(v) + eps`, as `torch.optim.RMSprop` does.
    """
    decay, eps = check_hyper("decay", decay, 0, below=1), check_hyper("eps", eps, 0, below=math.inf)
    return elementwise(_by_rms, state=["v"], name=name, decay=decay, eps=eps, eps_in_sqrt=bool(eps_in_sqrt))
