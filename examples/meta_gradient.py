"""Learn a learning rate, by differentiating the validation loss through five Muon steps."""

import torch
from torch import Tensor
from torch.func import grad, grad_and_value

import dmuon_fx as fx


def main(rounds: int = 20) -> list[float]:
    """The validation loss of each round."""
    torch.manual_seed(0)
    teacher, train, validation = torch.randn(16, 8) / 4, torch.randn(128, 16), torch.randn(128, 16)

    def loss(params: dict[str, Tensor], x: Tensor) -> Tensor:
        return (torch.tanh(x @ params["weight"]) - torch.tanh(x @ teacher)).square().mean()

    def loss_after_training(log_lr: Tensor) -> Tensor:
        tx, params = fx.muon(log_lr.exp()), {"weight": torch.zeros(16, 8)}
        state = tx.init(params)
        for _ in range(5):
            updates, state = tx.update(grad(loss)(params, train), state, params)
            params = fx.apply_updates(params, updates)
        return loss(params, validation)

    log_lr, outer = torch.tensor(0.01).log(), fx.adamw_update(0.2, betas=(0.5, 0.9), weight_decay=0.0)
    outer_state, losses = outer.init(log_lr), []
    for _ in range(rounds):
        slope, value = grad_and_value(loss_after_training)(log_lr)
        print(f"lr {log_lr.exp():.4f}  validation loss {value:.4f}")
        outer.step_(slope, outer_state, log_lr)
        losses.append(value.item())
    return losses


if __name__ == "__main__":
    main()
