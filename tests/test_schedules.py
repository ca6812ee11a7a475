"""The schedules' scalar functions, and `orthogonalize` against the SVD."""

import random

import pytest
import torch

import dmuon_fx as fx
import oracle

SCHEDULES = [fx.HALLEY, fx.POLAR_EXPRESS, fx.YOU, fx.JORDAN, fx.halley(quintics=3)]
GRID = torch.logspace(torch.tensor(1.25e-3).log10(), 0, 20_000, dtype=torch.float64)
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule.name)


def test_halleys_derived_constants_are_the_known_ones():
    assert fx.HALLEY.rational == pytest.approx((12560.17, 0.982313, 222.1709), rel=1e-6)
    assert fx.HALLEY.quintics == (pytest.approx((3.714329, -6.644890, 3.998364), rel=1e-4),)


@pytest.mark.parametrize(
    ("schedule", "slope", "low", "high"), [(fx.HALLEY, 829, 0.848, 1.152), (fx.POLAR_EXPRESS, 804, 0.846, 1.124)]
)
def test_a_schedule_has_its_documented_slope_and_range(schedule, slope, low, high):
    assert schedule(1e-9) / 1e-9 == pytest.approx(slope, abs=1)
    assert (schedule(GRID).min().item(), schedule(GRID).max().item()) == pytest.approx((low, high), abs=1e-3)


def test_more_quintics_give_a_tighter_polar_factor():
    one, two, three = ((fx.halley(quintics=n)(GRID) - 1).abs().max() for n in (1, 2, 3))
    assert three < two / 10 < one / 100


@each_schedule
def test_float64_equals_the_svd_on_random_shapes_ranks_and_scales(schedule):
    pick = random.Random(0)
    for _ in range(30):
        rows, cols = pick.randint(1, 40), pick.randint(1, 40)
        spectrum = [10 ** pick.uniform(-5, 0) for _ in range(pick.randint(1, min(rows, cols)))]
        x = oracle.with_spectrum(rows, cols, spectrum) * 10 ** pick.uniform(-100, 100)
        assert oracle.error(fx.orthogonalize(x, schedule=schedule), oracle.polar(x, schedule)) < 1e-9


@pytest.mark.parametrize("steps", [1, 2, 3, 6, 12])
@pytest.mark.parametrize("shape", [(12, 12), (12, 64)], ids=["direct", "gram"])
def test_a_custom_list_of_any_length_gives_its_own_function(steps, shape):
    schedule, x = [(1.875, -1.25, 0.375)] * steps, oracle.with_spectrum(*shape, torch.logspace(-3, 0, 12))
    assert oracle.error(fx.orthogonalize(x, schedule=schedule), oracle.polar(x, schedule)) < 1e-10


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_orthogonalize_keeps_batch_dimensions_and_dtype_and_leaves_its_input(dtype, target):
    x = torch.randn(2, 3, 20, 6).to(target.device, dtype)
    x[0, 1] = 0
    before, result = x.clone(), fx.orthogonalize(x)
    assert result.dtype == dtype
    assert torch.equal(x, before)
    assert not result[0, 1].any()
    assert oracle.error(result, oracle.polar(x, fx.HALLEY)) < target.tolerance + torch.finfo(dtype).eps


def test_orthogonalize_passes_an_empty_tensor_through():
    assert fx.orthogonalize(torch.ones(0, 3, 4)).shape == (0, 3, 4)


def test_a_nan_stays_in_its_own_matrix(target):
    x = torch.randn(2, 40, 96).to(target.device)
    x[0, 0, 0] = torch.nan
    result = fx.orthogonalize(x)
    assert result[0].isnan().any()
    assert oracle.error(result[1], oracle.polar(x[1], fx.HALLEY)) < target.tolerance
