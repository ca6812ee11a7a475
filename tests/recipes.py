"""The recipes of docs/recipes.md, and their formulas in float64 as `step(grad, param) -> update` for one matrix."""

import torch

import dmuon_fx as fx
import oracle


def hyperball_oracle(lr, zero_rms=0.02):
    radius = growing = None

    def step(u, p):
        nonlocal radius, growing
        u, p = oracle.wide(u), oracle.wide(p)
        if radius is None:
            growing = not p.any()
            radius = zero_rms * p.numel() ** 0.5 if growing else p.norm()
        moved = p - lr * radius * u / u.norm() if u.any() else p
        growing = growing and moved.norm() < radius
        return (moved if growing else radius * moved / moved.norm()) - p

    return step


def rms_oracle(decay, eps, eps_in_sqrt=True):
    v = 0.0

    def step(u, p=None):
        nonlocal v
        v = decay * v + (1 - decay) * oracle.wide(u) ** 2
        return u / ((v + eps).sqrt() if eps_in_sqrt else v.sqrt() + eps)

    return step


def adamuon(lr, weight_decay, schedule=fx.HALLEY):
    return fx.chain(
        fx.momentum(0.95),
        fx.newton_schulz(schedule=schedule),
        fx.scale_by_rms(0.95, eps_in_sqrt=False),
        fx.normalize_matrices(0.2),
        fx.add_decayed_weights(weight_decay),
        fx.scale_by_lr(lr),
    )


def adamuon_oracle(lr, weight_decay, schedule=fx.HALLEY):
    direction, even = oracle.momentum(), rms_oracle(0.95, 1e-8, eps_in_sqrt=False)

    def step(grad, param):
        u = even(oracle.polar(direction(grad), schedule))
        return -lr * (0.2 * u / torch.sqrt(u.square().mean()) + weight_decay * oracle.wide(param))

    return step
