"""Torch operations as an accelerator runs them: on 16-bit tensor cores, and with no float64.

On the CPU, the same operations round as they do on a GPU, except that no sum is truncated.
"""

import pytest
import torch

import dmuon_fx as fx
import oracle
from dmuon_fx.backends.torch.polar import TorchProducts, orthogonalize_with_torch
from dmuon_fx.backends.torch.tensor_cores import SHORTEST_SIDE, orthogonalize_on_tensor_cores
from dmuon_fx.polar import polar
from operations import Operations
from trees import clone


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def on_tensor_cores(x, schedule):
    return orthogonalize_on_tensor_cores([x.shape], [x], schedule, x.device)[0]()


def spiked(rows, cols):
    signs = torch.randn(rows, 3).sign() @ torch.randn(3, cols).sign()
    one_large_row = torch.randn(rows, cols) * torch.where(torch.arange(rows) == 0, 1.0, 1e-3)[:, None]
    noise = 2e-3 * torch.randn(rows, cols) / max(rows, cols) ** 0.5
    return torch.stack([signs / signs.norm() + noise, one_large_row, torch.ones(rows, cols)])


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "tall"), [(fx.HALLEY, False), (fx.POLAR_EXPRESS, True)], ids=["wide", "tall"])
def test_random_and_spiked_matrices_stay_within_the_kernels_tolerance(device, schedule, tall):
    shape = (720, SHORTEST_SIDE) if tall else (SHORTEST_SIDE, 720)
    x = torch.cat([torch.randn(1, *shape) * 1e25, spiked(*shape) * 1e-25])
    with Operations() as ran:
        results = on_tensor_cores(x.to(device), schedule).cpu()
    assert torch.float16 in ran.dtypes and torch.float64 not in ran.dtypes
    for result, expected, limit in zip(results, oracle.polar(x, schedule), (0.01, 0.02, 0.02, 0.1), strict=True):
        assert oracle.error(result, expected) < limit
    assert torch.linalg.eigvalsh(results.double() @ results.double().mT).max() < 1.17**2


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("schedule", [fx.HALLEY, fx.halley(quintics=2)], ids=lambda s: s.name)
def test_batches_of_several_shapes_share_their_squares(device, schedule, precision):
    shapes = [(1, 530, 530), (2, 530, 700), (1, 530, 700), (1, 900, 530)]
    inputs = [10.0**i * torch.randn(shape).to(device) for i, shape in enumerate(shapes)]
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast(device):
            results = [x(3.0) for x in orthogonalize_on_tensor_cores(shapes, iter(inputs), schedule, inputs[0].device)]
    finally:
        torch.set_float32_matmul_precision(before)
    for result, x in zip(results, inputs, strict=True):
        assert oracle.error(result, 3 * oracle.polar(x, schedule)) < 0.01


def test_a_zero_matrix_stays_zero_and_a_nonfinite_one_leaves_its_batch_alone(device):
    x = torch.randn(4, 40, 50, device=device)
    x[1], x[2, 3, 4], x[3, 5, 6] = 0, torch.inf, torch.nan
    result = on_tensor_cores(x, fx.HALLEY)
    assert oracle.error(result[0], oracle.polar(x[0], fx.HALLEY)) < 0.02
    assert not result[1].any() and result[2:].isnan().all()


@pytest.mark.parametrize("shape", [(3, 50), (8, 70_001), (200, 1700)], ids=str)
def test_long_sums_need_no_float64(device, shape):
    x = spiked(*shape).to(device)
    x /= x.norm(dim=(1, 2), keepdim=True)
    with Operations() as ran:
        result = polar(TorchProducts(x, may_widen=False), x, fx.HALLEY)
    assert torch.float64 not in ran.dtypes
    assert max(map(oracle.error, result, oracle.polar(x, fx.HALLEY))) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 64, 4096), (2, 512, 2048), (2, 2304, 768), (1, 2112, 4100)], ids=str)
def test_a_gpu_takes_no_float64_and_uses_tensor_cores_for_large_matrices(shape):
    x = torch.randn(shape, device="cuda")
    with Operations() as ran:
        result = orthogonalize_with_torch(x, fx.HALLEY, plain=True)
    assert torch.float64 not in ran.dtypes
    assert (torch.float16 in ran.dtypes) == (min(shape[1:]) >= SHORTEST_SIDE)
    assert oracle.error(result, oracle.polar(x, fx.HALLEY)) < 3e-3


@pytest.mark.gpu
def test_a_step_on_a_gpu_batches_matrices_by_short_side_and_clips_huge_gradients():
    shapes = {"square": (656, 656), "wide": (656, 1400), "tall": (2000, 656), "small": (24, 40), "other": (70, 24)}
    grads = {name: 1e21 * torch.randn(shape, device="cuda") for name, shape in shapes.items()}
    tx = fx.chain(fx.segment_clip(1.0, segments="all"), fx.newton_schulz())
    with fx.use_backend("torch"):
        updates, state = tx.update(grads, tx.init(grads))
    (stats,) = fx.clip_stats(state).values()
    assert stats["norm"].item() == pytest.approx(oracle.norm(grads.values()), rel=1e-6)
    for name, grad in grads.items():
        assert oracle.error(updates[name], oracle.polar(grad, fx.HALLEY)) < 0.01, name


@pytest.mark.gpu
def test_a_step_in_place_on_a_gpu_scales_each_shape_and_leaves_a_leaf_without_a_gradient():
    shapes = [(656, 656)] * 3 + [(656, 1400)] * 2 + [(2000, 656), (2, 656, 700)]
    params = {f"experts{i}": torch.randn(shape, device="cuda") for i, shape in enumerate(shapes)}
    grads, before = {name: torch.randn_like(p) for name, p in params.items()}, clone(params)
    tx = fx.muon_update(0.1, weight_decay=0.2)
    with fx.use_backend("torch"):
        tx.step_(grads | {"experts1": None}, tx.init(params), params)
    assert torch.equal(params.pop("experts1"), before["experts1"])
    for name, p in params.items():
        expected = oracle.muon(0.1, fx.HALLEY, weight_decay=0.2)(
            grads[name].cpu().double(), before[name].cpu().double()
        )
        assert oracle.error(p - before[name], expected) < 0.01, name


@pytest.mark.gpu
def test_a_step_on_a_gpu_stays_within_the_workspace_limit():
    shapes, limit = [(768, 768)] * 30 + [(768, 3072)] * 12 + [(2048, 512)] * 20, 128 << 20
    params = {f"w{i}": torch.randn(shape, device="cuda") for i, shape in enumerate(shapes)}
    grads, tx = {name: torch.randn_like(p) for name, p in params.items()}, fx.muon(1e-3)
    state = tx.init(params)
    with fx.use_backend("torch"), fx.workspace_limit(limit):
        tx.step_(grads, state, params)  # the vendor's libraries take their own workspaces once
        torch.cuda.reset_peak_memory_stats()
        tx.step_(grads, state, params)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < limit
