"""The expected results, in float64, from an SVD and plain formulas. It imports nothing from the package.

An optimizer here is a function `step(grad, param) -> update` for one leaf, which keeps its own moments.
"""

import math

import torch


def wide(x):
    return x.detach().double()


def error(actual, expected):
    """The L2 distance relative to `expected`; infinite if `actual` holds a NaN, or if only `expected` is zero."""
    actual, expected = wide(actual).cpu(), wide(torch.as_tensor(expected, dtype=torch.float64)).cpu()
    assert actual.shape == expected.shape
    distance = (actual - expected).norm()
    return (distance / expected.norm()).nan_to_num(math.inf, math.inf).item() if distance else 0.0


def with_spectrum(rows, cols, singular_values=None):
    """A random float64 matrix with these singular values: by default well conditioned, from 1 to 2."""
    if singular_values is None:
        singular_values = torch.linspace(1, 2, min(rows, cols))
    s = torch.as_tensor(singular_values, dtype=torch.float64)
    u, v = (torch.linalg.qr(torch.randn(size, len(s), dtype=torch.float64)).Q for size in (rows, cols))
    return (u * s) @ v.mT


def scalar_function(schedule, s):
    """What a `Schedule`, or a list of `(a, b, c)`, does to one singular value of a unit-norm matrix."""
    if getattr(schedule, "rational", None):
        k, p, q = schedule.rational
        s = p * s + q * s / (1 + k * s * s)
    for a, b, c in getattr(schedule, "quintics", schedule):
        s = s * (a + s * s * (b + c * s * s))
    return s


def polar(x, schedule):
    """The schedule's exact result for each matrix of `[..., rows, cols]`."""
    u, s, vh = torch.linalg.svd(wide(x), full_matrices=False)
    s = (s / s[..., :1]).nan_to_num(0.0)
    s = (s / s.norm(dim=-1, keepdim=True)).nan_to_num(0.0)
    return (u * scalar_function(schedule, s).unsqueeze(-2)) @ vh


def shape_scale(scale, rows, cols):
    return {
        "match_rms_adamw": 0.2 * max(rows, cols) ** 0.5,
        "original": max(1, rows / cols) ** 0.5,
        "spectral": (rows / cols) ** 0.5,
        None: 1.0,
    }[scale]


def norm(tensors):
    return math.sqrt(sum(wide(x).square().sum().item() for x in tensors))


def clip_coefficient(tensors, max_norm):
    return min(1.0, max_norm / (norm(tensors) + 1e-6))


def momentum(beta=0.95, nesterov=True):
    m = 0.0

    def step(grad, param=None):
        nonlocal m
        m = beta * m + wide(grad)
        return wide(grad) + beta * m if nesterov else m

    return step


def normalize_rows(beta=0.95, eps=1e-10):
    """For `[..., rows, cols]`."""
    v = 0.0

    def step(x, param=None):
        nonlocal v
        x = wide(x)
        v = beta * v + (1 - beta) * x.square().mean(-1, keepdim=True)
        even = x / (v.sqrt() + eps)
        return even * (x.norm(dim=(-2, -1), keepdim=True) / even.norm(dim=(-2, -1), keepdim=True)).nan_to_num(0.0)

    return step


def adam(betas=(0.9, 0.999), eps=1e-8):
    m, v, t = 0.0, 0.0, 0

    def step(grad, param=None):
        nonlocal m, v, t
        t += 1
        m = betas[0] * m + (1 - betas[0]) * wide(grad)
        v = betas[1] * v + (1 - betas[1]) * wide(grad) ** 2
        return m / (1 - betas[0] ** t) / ((v / (1 - betas[1] ** t)).sqrt() + eps)

    return step


def adamw(lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    direction = adam(betas, eps)
    return lambda grad, param: -lr * (direction(grad) + weight_decay * wide(param))


def muon(lr, schedule, beta=0.95, nesterov=True, weight_decay=0.0, scale="match_rms_adamw"):
    """For a leaf `[..., rows, cols]`."""
    direction = momentum(beta, nesterov)

    def step(grad, param):
        factor = shape_scale(scale, *grad.shape[-2:])
        return -lr * (factor * polar(direction(grad), schedule) + weight_decay * wide(param))

    return step
