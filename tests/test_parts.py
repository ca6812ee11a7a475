"""Cautious decay, the warm-up schedules and bfloat16 moments."""

import math

import pytest
import torch

import dmuon_fx as fx
import oracle


@pytest.mark.interpreter
def test_cautious_decay_acts_only_where_update_and_parameter_agree(target):
    update = torch.tensor([1.0, -1.0, 1.0, -1.0, 0.0, 1e-30], device=target.device)
    param = torch.tensor([2.0, -2.0, -2.0, 2.0, 2.0, -1e-30], device=target.device)
    tx = fx.add_cautious_decay(0.5)
    result, _ = tx.update(update, tx.init(param), param)
    assert torch.equal(result.cpu(), torch.tensor([2.0, -2.0, 1.0, -1.0, 1.0, 1e-30]))


def test_the_recipe_with_cautious_decay_matches_the_oracle():
    shapes = {"up": (6, 9), "embed": (5, 4), "bias": (7,)}
    params = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    directions = {"up": oracle.muon(-1, fx.HALLEY), "embed": oracle.adam(), "bias": oracle.adam()}
    tx = fx.muon(0.1, weight_decay=0.3, cautious_decay=True)
    state = tx.init(params)
    for _ in range(3):
        grads = {name: torch.randn_like(param) for name, param in params.items()}
        updates, state = tx.update(grads, state, params)
        for name, param in params.items():
            u = directions[name](grads[name], param)
            decay = 0.3 * param * (u * param >= 0) * (name != "bias")
            assert oracle.error(updates[name], -0.1 * (u + decay)) < 1e-9


@pytest.mark.parametrize(("warmup", "total"), [(0, 7), (1, 2), (4, 11)])
@pytest.mark.parametrize(
    ("make", "decay"),
    [(fx.warmup_cosine, lambda done: (1 + math.cos(math.pi * done)) / 2), (fx.warmup_linear, lambda done: 1 - done)],
)
def test_a_schedule_rises_to_its_peak_and_decays_to_its_end(make, decay, warmup, total):
    tx, one = fx.scale_by_lr(make(0.3, warmup, total, end=0.05)), torch.ones((), dtype=torch.float64)
    state = tx.init(one)
    for step in range(total + 3):
        update, state = tx.update(one, state)
        done = min(1, (step - warmup) / (total - warmup))
        assert -update.item() == pytest.approx(0.3 * step / warmup if step < warmup else 0.05 + 0.25 * decay(done))


def test_a_schedules_peak_is_differentiable():
    slope = torch.func.grad(lambda peak: fx.warmup_cosine(peak, 4, 8)(torch.tensor(6)))(torch.tensor(0.1))
    assert slope.item() == pytest.approx(0.5)


@pytest.mark.parametrize("arguments", [(0.1, 5, 5), (0.1, -1, 5), (-0.1, 1, 5)])
def test_a_schedule_that_makes_no_sense_is_refused(arguments):
    with pytest.raises(ValueError, match=r"warmup_steps|peak"):
        fx.warmup_linear(*arguments)


@pytest.mark.parametrize("name", ["momentum", "scale_by_adam"])
def test_a_bfloat16_moment_neither_stalls_on_its_way_up_nor_down(target, name):
    # Rounded to nearest, it would stop up to 80% short of its limit and never fall again.
    beta, narrow = 0.999, {"state_dtype": torch.bfloat16}
    tx = fx.momentum(beta, **narrow) if name == "momentum" else fx.scale_by_adam((beta, beta), **narrow)
    grad = torch.randn(512, device=target.device) * torch.logspace(-6, 6, 512, device=target.device)
    state, exact = tx.init(grad), 0.0
    for weight in (1, 0):
        for _ in range(600):
            _, state = tx.update(weight * grad, state)
            exact = beta * exact + weight * (1 if name == "momentum" else 1 - beta)
        moment = state[name]["m"]["param"]
        errors = moment.double() / (exact * grad) - 1
        assert moment.dtype == torch.bfloat16
        assert errors.abs().max() < 0.05
        assert errors.mean().abs() < 2**-7  # one last place


@pytest.mark.interpreter
def test_a_bfloat16_moment_is_one_of_the_two_values_around_the_exact_one(target):
    powers = 2.0 ** torch.arange(-100, 100, 7)
    grad = torch.cat([torch.randn(2000), powers, powers * (1 - 2**-10), powers * (1 + 2**-10), torch.zeros(1)])
    toward_zero = (grad.view(torch.int32) >> 16).to(torch.int16)
    below, above = toward_zero.view(torch.bfloat16), (toward_zero + 1).view(torch.bfloat16)
    tx = fx.momentum(0.0, state_dtype=torch.bfloat16)
    state = tx.init(grad.to(target.device))
    for _ in range(5):
        _, state = tx.update(grad.to(target.device), state)
        moment = state["momentum"]["m"]["param"].cpu()
        assert ((moment == below) | ((moment == above) & (grad != below))).all()


def test_state_dtype_narrows_first_moments_only():
    state = fx.muon(0.1, state_dtype=torch.bfloat16).init({"up": torch.ones(3, 3), "bias": torch.ones(3)})
    assert state["momentum"]["m"]["up"].dtype == state["scale_by_adam"]["m"]["bias"].dtype == torch.bfloat16
    assert state["scale_by_adam"]["v"]["bias"].dtype == torch.float32
