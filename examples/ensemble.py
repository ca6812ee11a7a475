"""Train an ensemble in one `vmap`: each member has its own weights, optimizer state and learning rate."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, stack_module_state, vmap

import dmuon_fx as fx

RATES = (1e-4, 1e-3, 1e-2, 3e-2)


def optimizer(lr: Tensor) -> fx.Transform:
    return fx.chain(fx.segment_clip(1.0), fx.muon(lr))


def main(steps: int = 100) -> Tensor:
    """Each member's last loss."""
    torch.manual_seed(0)
    x = torch.randn(256, 8)
    y = torch.sin(x @ torch.randn(8, 4) / 2)
    models = [nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)) for _ in RATES]

    def loss(params: dict[str, Tensor]) -> Tensor:
        return (functional_call(models[0], params, x) - y).square().mean()

    def step(lr: Tensor, params: dict[str, Tensor], state: dict[str, Any]) -> tuple[Any, Any, Tensor]:
        grads, value = grad_and_value(loss)(params)
        updates, state = optimizer(lr).update(grads, state, params)
        return fx.apply_updates(params, updates), state, value

    rates = torch.tensor(RATES)
    # Detached, or autograd would keep a graph of the whole run.
    params = {name: stacked.detach() for name, stacked in stack_module_state(models)[0].items()}
    state = vmap(lambda lr, params: optimizer(lr).init(params))(rates, params)
    for _ in range(steps):
        params, state, losses = vmap(step)(rates, params, state)
    for lr, value in zip(RATES, losses, strict=True):
        print(f"lr {lr:<6g} loss {value:.4f}")
    return losses


if __name__ == "__main__":
    main()
