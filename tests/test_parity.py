"""Configured alike, the chains take the steps of torch's own optimizers."""

import pytest
import torch
from torch import nn

import dmuon_fx as fx
import oracle


def travels(start, *makers):
    """How far each optimizer moves each parameter in 20 steps on the same gradients."""
    runs = [{name: nn.Parameter(value.clone()) for name, value in start.items()} for _ in makers]
    optimizers = [make(params) for make, params in zip(makers, runs, strict=True)]
    for _ in range(20):
        grads = {name: torch.randn_like(value) for name, value in start.items()}
        for params, opt in zip(runs, optimizers, strict=True):
            for name, param in params.items():
                param.grad = grads[name].clone()
            opt.step()
    return [{name: params[name] - start[name] for name in start} for params in runs]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize("options", [{}, {"betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}])
def test_adamw_update_is_torchs_adamw_to_rounding(target, dtype, tolerance, options):
    if dtype == torch.float64 and target.backend != "torch":
        pytest.skip("float64 runs on the torch backend")
    start = {str(shape): torch.randn(shape, dtype=dtype, device=target.device) for shape in [(17, 9), (33,)]}
    ours, theirs = travels(
        start,
        lambda params: fx.Optimizer(params, fx.adamw_update(0.05, **options)),
        lambda params: torch.optim.AdamW(params.values(), 0.05, **options),
    )
    assert max(oracle.error(ours[name], theirs[name]) for name in start) < tolerance


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("scale", ["original", "match_rms_adamw"])
def test_muon_update_is_torchs_muon_within_its_bfloat16_error(target, nesterov, scale):
    start = {str(shape): torch.randn(shape, device=target.device) for shape in [(48, 96), (80, 40), (64, 64)]}
    options = {"weight_decay": 0.1, "momentum": 0.9, "nesterov": nesterov}

    class Exact:
        def __init__(self, params):
            self.rules = {p: oracle.muon(0.02, fx.JORDAN, 0.9, nesterov, 0.1, scale) for p in params.values()}

        def step(self):
            for param, rule in self.rules.items():
                param.data += rule(param.grad, param)

    ours, theirs, exact = travels(
        start,
        lambda params: fx.Optimizer(params, fx.muon_update(0.02, schedule=fx.JORDAN, scale=scale, **options)),
        lambda params: torch.optim.Muon(params.values(), 0.02, adjust_lr_fn=scale, **options),
        Exact,
    )
    for name in start:
        assert oracle.error(ours[name], theirs[name]) < 0.02
        assert oracle.error(ours[name], exact[name]) < oracle.error(theirs[name], exact[name])
