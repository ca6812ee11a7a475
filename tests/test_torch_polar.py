"""Orthogonalization in torch operations, plain and differentiable, and as compiled loops on the CPU."""

from contextlib import contextmanager

import pytest
import torch

import dmuon_fx as fx
import oracle
from dmuon_fx.backends.torch.polar import orthogonalize_with_torch
from dmuon_fx.runtime.dispatch import uses_llvm

SCHEDULES = [fx.HALLEY, fx.halley(quintics=3), fx.POLAR_EXPRESS, fx.JORDAN, fx.Schedule(((1.5, 0.0, -0.5),) * 3)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["plain", "differentiable", "compiled"])
def polar(request, device):
    if request.param == "compiled" and not uses_llvm(torch.device(device)):
        pytest.skip("needs the CPU's compiled loops")

    def run(x, schedule=fx.HALLEY):
        batch = x.to(device).reshape(-1, *x.shape[-2:])
        if request.param == "compiled":
            result = fx.orthogonalize(batch, schedule=schedule)
        else:
            result = orthogonalize_with_torch(batch, schedule, plain=request.param == "plain")
        assert result.dtype == x.dtype
        return result.reshape(x.shape).cpu()

    return run


@contextmanager
def matmul_precision(name):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule.name)
def test_every_shape_equals_the_oracle_in_float64(polar, schedule):
    for shape in [(1, 1), (1, 7), (7, 1), (3, 5, 5), (4, 90), (2, 129, 130), (2, 300, 131), (257, 500)]:
        x = torch.randn(shape, dtype=torch.float64)
        assert oracle.error(polar(x, schedule), oracle.polar(x, schedule)) < 1e-9, shape


def test_a_batch_of_several_chunks_equals_the_oracle(polar):
    x = torch.randn(7, 8, 40_000) * torch.logspace(-9, 9, 7).view(-1, 1, 1)
    assert oracle.error(polar(x), oracle.polar(x, fx.HALLEY)) < 1e-3


def test_any_layout_gives_the_same_result_and_the_input_is_kept(polar):
    x = torch.randn(2, 140, 300, dtype=torch.float64)
    for view in (x.mT, x[:, 1::2, ::3], x[:1].expand(3, -1, -1)):
        before = view.clone()
        assert oracle.error(polar(view), oracle.polar(view, fx.HALLEY)) < 1e-9
        assert torch.equal(view, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_result_is_the_same_from_the_least_subnormal_to_the_largest_scale(polar, dtype):
    info = torch.finfo(dtype)
    x = torch.tensor([[4.0, 1, 0], [-2, 3, 1]], dtype=torch.float64)
    scales = [info.tiny * info.eps, info.tiny, 1.0, 1 / info.tiny / 2]
    results = polar(torch.stack([x * scale for scale in scales]).to(dtype))
    for result in results:
        assert oracle.error(result, oracle.polar(x, fx.HALLEY)) < max(info.eps, 2e4 * min(info.eps, 2**-23))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("schedule", [fx.HALLEY, fx.POLAR_EXPRESS], ids=lambda schedule: schedule.name)
def test_a_nonfinite_matrix_gives_nan_and_leaves_its_batch_alone(polar, schedule, bad):
    for shape in [(4, 6), (140, 150)]:
        x = torch.randn(3, *shape)
        x[2] = 0
        clean = polar(x, schedule)
        x[1, 2, 3] = bad
        result = polar(x, schedule)
        assert result[1].isnan().all()
        assert torch.equal(result[0], clean[0])
        assert not result[2].any()


@pytest.mark.parametrize("shape", [(2, 1 << 19), (8, 1 << 17), (64, 16384), (200, 1600), (256, 256)], ids=str)
def test_halley_stays_bounded_in_float32_on_low_rank_input_with_long_sides(polar, shape):
    rows, cols = shape
    u, v, noise = torch.randn(rows, 1), torch.randn(1, cols), torch.randn(shape) * 2e-3 * rows**0.5
    x = torch.stack([u * v, torch.ones(shape), u.expand(shape), u * v.sign(), u * v + noise, 1 + noise])
    for result in (polar(x).double(), polar(x.mT.contiguous()).mT.double()):
        assert result.isfinite().all()
        assert torch.linalg.eigvalsh(result @ result.mT).max().sqrt() < 1.2


@pytest.mark.parametrize(
    "setting",
    [
        lambda device: torch.autocast(device, dtype=torch.bfloat16),
        lambda device: matmul_precision("high"),
        lambda device: matmul_precision("medium"),
        lambda device: torch.device("meta"),
    ],
    ids=["autocast", "tf32", "bf16", "default-device"],
)
def test_global_settings_change_neither_the_result_nor_its_derivative(polar, device, setting):
    x, weights = oracle.with_spectrum(160, 200).float().to(device), torch.randn(160, 200).to(device)
    gradient = torch.func.grad(lambda x: (fx.orthogonalize(x) * weights).sum())
    with setting(device):
        result, derivative = polar(x), gradient(x)
    assert oracle.error(result, oracle.polar(x, fx.HALLEY)) < 1e-4
    assert oracle.error(derivative, gradient(x.double())) < 1e-3
