"""A seeded search among low-rank, spiked and badly scaled matrices for the kernels' worst results."""

import random

import pytest
import torch

import dmuon_fx as fx
import oracle


def hard_matrix(chance, largest):
    rows, cols = (
        round(largest ** chance.uniform(0, 1) if chance.random() < 0.3 else chance.uniform(1, largest)) for _ in "rc"
    )
    rank = min(rows, cols, chance.choice([1, 1, 2, 3, 8]))
    left, right = torch.randn(rows, rank).double(), torch.randn(rank, cols).double()
    kind = chance.choice(["dense", "signs", "constant", "outliers"])
    if kind == "outliers":
        left, right = left * (2 * torch.randn(rows, 1)).exp(), right * (2 * torch.randn(cols)).exp()
    elif kind != "dense":
        left, right = (x.sign() if kind == "signs" else torch.ones_like(x) for x in (left, right))
    x = left @ right
    floor = chance.choice([0, 1e-4, 1e-3, 2e-3, 1e-2]) / max(rows, cols) ** 0.5
    x = x / x.norm().clamp_min(1e-9) + floor * torch.randn(rows, cols)
    return kind, (x * 10 ** chance.uniform(-25, 25)).float()


@pytest.mark.interpreter
@pytest.mark.parametrize("schedule", [fx.HALLEY, fx.POLAR_EXPRESS, fx.halley(quintics=2)], ids=lambda s: s.name)
def test_hard_matrices_stay_within_the_documented_tolerance(target, schedule):
    count, largest = (150, 700) if target.device == "cuda" else (6 if target.backend == "triton" else 60, 200)
    chance, worst = random.Random(0), {}
    for _ in range(count):
        kind, x = hard_matrix(chance, largest)
        x = x.to(target.device)
        result = fx.orthogonalize(x, schedule=schedule)
        assert result.isfinite().all()
        found = torch.linalg.matrix_norm(result.cpu(), 2).item(), oracle.error(result, oracle.polar(x.cpu(), schedule))
        worst[kind] = tuple(map(max, found, worst.get(kind, found)))
    print("worst", target, schedule.name, {kind: [round(value, 4) for value in pair] for kind, pair in worst.items()})
    top, error = map(max, *worst.values())
    assert top < 1.2
    assert error < (0.5 if target.gpu_kernels else 0.02)
