"""A seeded search among low-rank, spiked and badly scaled matrices for the kernels' worst results."""

import itertools
import random

import pytest
import torch

import dmuon_fx as fx
import oracle

# The table in docs/method.md: each schedule's relative error on the kernels, and its largest singular value.
DOCUMENTED = {fx.HALLEY: (0.2, 1.2), fx.halley(quintics=2): (0.35, 1.01), fx.POLAR_EXPRESS: (0.2, 1.17)}
ERROR_IN_FLOAT32 = {"cpu": 0.004, "cuda": 0.01}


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


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize("schedule", DOCUMENTED, ids=lambda s: s.name)
def test_hard_matrices_stay_within_the_documented_tolerance(target, schedule):
    count, largest = (150, 700) if target.device == "cuda" else (6 if target.backend == "triton" else 60, 200)
    error_in_16_bits, largest_singular_value = DOCUMENTED[schedule]
    chance = random.Random(0)
    for _ in range(count):
        kind, x = hard_matrix(chance, largest)
        result = fx.orthogonalize(x.to(target.device), schedule=schedule).cpu()
        in_16_bits = target.gpu_kernels or (target.device == "cuda" and min(x.shape) > 640)
        limit = error_in_16_bits if in_16_bits else ERROR_IN_FLOAT32[target.device]
        assert oracle.error(result, oracle.polar(x, schedule)) < limit, (kind, x.shape)
        assert torch.linalg.matrix_norm(result, 2) < largest_singular_value, (kind, x.shape)


@pytest.mark.gpu
def test_long_sums_of_like_terms_keep_every_singular_value_in_bounds(target):
    """Tensor cores truncate each term, and the Halley step magnifies whatever bias the Gram matrix keeps of that."""
    chance = random.Random(0)
    for rows, cols in [*itertools.product([8, 120], [1000, 4096, 100000]), (700, 16384)]:
        for _ in range(6):
            count, rank = 40 if rows * cols < 10**6 else 8, chance.choice([2, 3, 3, 4])
            left, right = (torch.randn(count, *shape, device=target.device) for shape in ((rows, rank), (rank, cols)))
            x = left.sign() @ right.sign() if chance.random() < 0.7 else left**3 @ right**5
            noise = chance.uniform(1e-3, 3e-3) * torch.randn_like(x) / cols**0.5
            result = fx.orthogonalize(x / x.norm(dim=(1, 2), keepdim=True) + noise).double()
            room = 1.2**2 * torch.eye(rows).to(result) - result @ result.mT
            assert not torch.linalg.cholesky_ex(room).info.any(), (rows, cols)


@pytest.mark.gpu
@pytest.mark.parametrize("side", [2100, 4300])
def test_a_factorisation_of_several_panels_is_as_exact_as_one(target, side):
    noise = torch.randn(side, 4500, device=target.device)
    spike = noise[:, :1].sign() * noise[:1].sign()
    for x, limit in ((noise, 0.01), (spike / spike.norm() + 2e-3 * noise / 4500**0.5, 0.05)):
        result, exact = fx.orthogonalize(x).double(), fx.orthogonalize(x.double())
        assert oracle.error(result, exact) < limit
        assert not torch.linalg.cholesky_ex(1.2**2 * torch.eye(side).to(result) - result @ result.T).info
