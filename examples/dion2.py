"""Dion2 (arXiv 2512.16928): Muon on only the largest rows of the momentum, as a matrixwise stage."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

import dmuon_fx as fx


def first_state(rows: int, cols: int) -> dict[str, Tensor]:
    return {"m": torch.zeros(rows, cols)}


def dion2_rule(
    fraction: float, g: Tensor, state: Mapping[str, Tensor], momentum: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """`g` and `state["m"]` are `[matrices, rows, cols]`."""
    m = state["m"] + g
    _, rows, cols = m.shape
    largest = m.abs().sum(2).topk(math.ceil(fraction * rows)).indices[:, :, None].expand(-1, -1, cols)
    chosen = m.gather(1, largest)
    direction = torch.zeros_like(m).scatter(1, largest, fx.orthogonalize(chosen))
    # The other rows do not decay: they build up until their turn comes.
    return direction, {"m": m.scatter(1, largest, momentum * chosen)}


def dion2(lr: float, fraction: float = 0.25, momentum: float = 0.95, weight_decay: float = 0.0) -> fx.Transform:
    """For a tree of matrices. Under sharding, rows are chosen from the whole matrix, on the rank that owns it."""
    rule = partial(dion2_rule, fraction)  # it sets a shape, so it cannot be a live keyword
    return fx.chain(
        fx.matrixwise(rule, state=first_state, name="dion2", momentum=momentum),
        fx.scale_by_shape("spectral"),
        fx.add_decayed_weights(weight_decay),
        fx.scale_by_lr(lr),
    )


if __name__ == "__main__":
    tx = fx.partition({"muon": dion2(0.02), "adamw": fx.adamw_update(3e-3)}, fx.muon_labels)
    print(tx.explain(dict(torch.nn.Linear(8, 8).named_parameters())))
