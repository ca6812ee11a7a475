"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbases of the running GGᵀ and GᵀG, as a matrixwise stage.

This version refreshes the bases after every step, by one power iteration. The authors' default is every tenth.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

import dmuon_fx as fx


def first_state(rows: int, cols: int) -> dict[str, Tensor]:
    moments = {"m": torch.zeros(rows, cols), "v": torch.zeros(rows, cols), "steps": torch.zeros(1, 1)}
    grams = {"left": torch.zeros(rows, rows), "right": torch.zeros(cols, cols)}
    return moments | grams | {"q_left": torch.eye(rows), "q_right": torch.eye(cols)}


def refresh(gram: Tensor, basis: Tensor) -> Tensor:
    # A shift keeps the eigenvectors, and stops rounding errors from choosing the basis where the rank is low.
    shift = 0.01 * gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-12
    return torch.linalg.qr(gram @ basis + shift * basis).Q


def soap_rule(
    g: Tensor, state: Mapping[str, Tensor], beta1: Tensor, beta2: Tensor, eps: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """`g` is `[matrices, rows, cols]`, and each state tensor has the same first dimension."""
    q_left, q_right, steps = state["q_left"], state["q_right"], state["steps"] + 1
    m = g.lerp(state["m"], beta1)
    v = (q_left.mT @ g @ q_right).square().lerp(state["v"], beta2)
    root = (v / (1 - beta2**steps)).clamp_min(1e-30).sqrt()
    direction = q_left.mT @ m @ q_right / (1 - beta1**steps) / (root + eps)

    left, right = (g @ g.mT).lerp(state["left"], beta2), (g.mT @ g).lerp(state["right"], beta2)
    new = {"m": m, "v": v, "steps": steps, "left": left, "right": right}
    new |= {"q_left": refresh(left, q_left), "q_right": refresh(right, q_right)}
    return q_left @ direction @ q_right.mT, new


def soap(lr: float, betas: tuple[float, float] = (0.95, 0.95), weight_decay: float = 0.0) -> fx.Transform:
    """For a tree of matrices. Under sharding, each matrix's state lives on the rank that works on it."""
    return fx.chain(
        fx.matrixwise(soap_rule, state=first_state, name="soap", beta1=betas[0], beta2=betas[1], eps=1e-8),
        fx.add_decayed_weights(weight_decay),
        fx.scale_by_lr(lr),
    )


if __name__ == "__main__":
    tx = fx.partition({"muon": soap(3e-3), "adamw": fx.adamw_update(3e-3)}, fx.muon_labels)
    print(tx.explain(dict(torch.nn.Linear(8, 8).named_parameters())))
