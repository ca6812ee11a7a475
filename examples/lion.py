"""A transform of your own: Lion (Chen et al., arXiv 2302.06675). Run its unit test with `pytest examples/lion.py`."""

from collections.abc import Mapping

import torch
from torch import Tensor

import dmuon_fx as fx


def lion_rule(
    update: Tensor, state: Mapping[str, Tensor], leaf: fx.LeafView, b1: Tensor, b2: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    return torch.sign(update.lerp(state["m"], b1)), {"m": update.lerp(state["m"], b2)}


def lion(lr: float, b1: float = 0.9, b2: float = 0.99, weight_decay: float = 0.0) -> fx.Transform:
    """The three stages merge into one pass."""
    return fx.chain(
        fx.elementwise(lion_rule, state=["m"], name="lion", b1=b1, b2=b2),
        fx.add_decayed_weights(weight_decay),
        fx.scale_by_lr(lr),
    )


def test_lion_keeps_the_contract() -> None:
    fx.testing.check_transform(lion(0.1, weight_decay=0.1))


def test_lion_follows_its_momentum_against_a_small_gradient() -> None:
    tx, params = lion(0.5), {"w": torch.zeros(2)}
    state = tx.init(params)
    tx.step_({"w": torch.tensor([100.0, 100.0])}, state, params)  # m = 1
    tx.step_({"w": torch.tensor([-8.0, -10.0])}, state, params)  # 0.9 m + 0.1 g = 0.1, -0.1
    assert params["w"].tolist() == [-1.0, 0.0]


if __name__ == "__main__":
    print(lion(1e-4).explain(dict(torch.nn.Linear(8, 8).named_parameters())))
