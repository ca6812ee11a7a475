"""AdamW (Loshchilov and Hutter, arXiv 1711.05101)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..plan.hyper import Hyper, Scalar, check_hyper
from ..plan.stages import Elementwise, LeafView
from ..runtime.transform import Transform
from .cautious import add_cautious_decay
from .combine import chain
from .momentum import largest, round_unbiased, saturate, state_dtype_name
from .scaling import add_decayed_weights, scale_by_lr


def _rates(beta1: Scalar, beta2: Scalar, eps: Scalar) -> dict[str, Scalar]:
    # In float32, 1 - 0.999 has only four good digits.
    return {"rate1": 1 - beta1, "rate2": 1 - beta2, "eps": eps}


def _adam(
    update: Tensor,
    state: Mapping[str, Tensor],
    leaf: LeafView,
    rate1: Tensor,
    rate2: Tensor,
    eps: Tensor,
    stored_as: str | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    def debias(rate: Tensor) -> Tensor:
        """1 / (1 - β^t)."""
        return -1 / torch.expm1((leaf.count + 1) * torch.log1p(-rate))

    limit = math.sqrt(largest(update.dtype, stored_as)) / 2  # its square must be finite
    update = saturate(update, limit, update, leaf)
    m = torch.addcmul(state["m"] * (1 - rate1), rate1, update)
    v = torch.addcmul(state["v"] * (1 - rate2), rate2 * update, update)
    # The root has no derivative at zero; there, the floor makes it flat.
    root = v.clamp_min(torch.finfo(v.dtype).tiny).sqrt()
    direction = m * debias(rate1) / torch.addcmul(eps, root, debias(rate2).sqrt())
    return direction, {"m": round_unbiased(m, leaf.count) if stored_as == "bfloat16" else m, "v": v}


def scale_by_adam(
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    *,
    state_dtype: torch.dtype | None = None,
    name: str = "scale_by_adam",
) -> Transform:
    """Adam's bias-corrected `m / (sqrt(v) + eps)`. `state_dtype` is for `m` alone: in bfloat16, `v` stops moving."""
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise ValueError(f"betas is {betas!r}. Pass a pair, such as (0.9, 0.999).")
    hyper = {f"beta{i + 1}": check_hyper(f"betas[{i}]", beta, 0, below=1) for i, beta in enumerate(betas)}
    hyper["eps"] = check_hyper("eps", eps, 0)
    state, options = {"m": state_dtype, "v": None}, {"stored_as": state_dtype_name(state_dtype)}
    return Transform((Elementwise(name=name, rule=_adam, state=state, hyper=hyper, options=options, derive=_rates),))


def adamw_update(
    lr: Hyper,
    *,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.01,
    decay_vectors: bool = True,
    cautious_decay: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """The step of `torch.optim.AdamW`."""
    decay = add_cautious_decay if cautious_decay else add_decayed_weights
    return chain(
        scale_by_adam(betas, eps, state_dtype=state_dtype),
        decay(weight_decay, decay_vectors=decay_vectors),
        scale_by_lr(lr),
    )
