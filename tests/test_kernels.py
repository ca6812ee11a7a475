"""The kernels by themselves: products, block factors and generated passes."""

from dataclasses import replace

import pytest
import torch

import dmuon_fx as fx
import oracle
from dmuon_fx.kernels.pointwise.operations import OPERATIONS
from dmuon_fx.kernels.syrk.product import BlockFactor, MatrixBatch, Product, Region, SplitKSum
from dmuon_fx.kernels.syrk.tiled_polar import TiledPolar, padded_shape
from dmuon_fx.kernels.syrk.tiling import lower_triangle, rectangle
from dmuon_fx.runtime.dispatch import kernels_for
from every_operation import every_operation

pytest.importorskip("triton")


@pytest.fixture
def kernels(target):
    if not target.gpu_kernels:
        pytest.skip("has no kernels")
    return kernels_for(torch.empty(0, device=target.device).device)


@pytest.fixture(params=["own", "other"])
def products(kernels, request):
    """Also with the loads that the device does not use by default: plain ones on a GPU, and TMA in the interpreter."""
    if request.param == "own":
        return kernels
    if kernels.name != "triton":
        pytest.skip("has one way to load")
    from dmuon_fx.kernels.syrk.triton_products import TritonKernels

    return TritonKernels(kernels.device, "sm80" if kernels.device.type == "cuda" else "sm90")


def matrices(kernels, *shapes):
    """An arena full of NaN, and matrices in it."""
    region, made = Region(0), []
    for shape in shapes:
        made.append(MatrixBatch(region, region.size, *shape))
        region.size += shape[0] * made[-1].matrix_bytes
    return torch.full((region.size,), 0xFF, dtype=torch.uint8, device=kernels.device), made


def sizes(kernels):
    """Batch, short side and long side. The larger ones take several waves, and the last one's sums start midway."""
    return [(3, 256, 384)] + [(37, 384, 640), (11, 1152, 8320)] * (kernels.device.type == "cuda")


@pytest.mark.interpreter
@pytest.mark.parametrize("tall", [False, True])
def test_a_symmetric_product_is_right_and_equals_its_transpose(products, tall):
    for batch, short, long in sizes(products):
        side, square = (batch, long, short) if tall else (batch, short, long), (batch, short, short)
        arena, (a, b, first, second, out) = matrices(products, side, side, square, square, square)
        x, y, c, d = (part.tensor(arena).normal_().double() for part in (a, b, first, second))
        (a, b), (x, y) = (a.t, b.t) if tall else (a, b), (x.mT, y.mT) if tall else (x, y)
        product = Product(a, b, out, lower_triangle(short, 128, long), scale=0.05, shift=3.0, lower=True, mirror=True)
        for dither in (False, True):
            products.product(replace(product, addends=((2.0, first), (-0.5, second)), dither=dither))(arena).run()
            result, expected = out.tensor(arena), 0.05 * x @ y.mT + 2 * c - d / 2 + 3 * torch.eye(short).to(x)
            assert torch.equal(result, result.mT)
            assert oracle.error(result.tril(), expected.tril()) < 4e-4


@pytest.mark.interpreter
@pytest.mark.parametrize("tall", [False, True])
def test_applying_a_square_counts_its_low_diagonal(products, tall):
    for batch, short, long in sizes(products):
        side, square = (batch, long, short) if tall else (batch, short, long), (batch, short, short)
        arena, (root, high, low, x, out) = matrices(products, square, square, square, side, side)
        w, values = (part.tensor(arena).normal_().double() for part in (root, x))
        # fp16 has only whole numbers near the shift, so the diagonal's fractions are all in `low`.
        made = Product(root, root, high, lower_triangle(short, 128, short), out_low=low, scale=1e-3, shift=1500.0)
        products.product(replace(made, lower=True, mirror=True, low_band=True))(arena).run()
        high.tensor(arena).diagonal(0, 1, 2).sub_(1500)
        q = 1e-3 * w @ w.mT
        product = Product(high, x if tall else x.t, out.t if tall else out, rectangle(short, 128, long), a_low=low)
        products.product(product)(arena).run()
        assert oracle.error(out.tensor(arena), values @ q.mT if tall else q @ values) < 4e-4


@pytest.mark.gpu
def test_flushing_removes_the_bias_of_a_long_sum(products):
    arena, (x, high, low) = matrices(products, (1, 256, 65536), (1, 256, 256), (1, 256, 256))
    values = x.tensor(arena).uniform_(0.5, 1).double()
    errors = []
    for flush_every in (0, 256):
        product = Product(x, x, high, lower_triangle(256, 128, 65536), out_low=low, flush_every=flush_every)
        products.product(product)(arena).run()
        total = high.tensor(arena).double() + low.tensor(arena).double()
        errors.append(oracle.error(total.tril(), (values @ values.mT).tril()))
    assert errors[1] < min(2e-5, errors[0] / 8)


@pytest.mark.interpreter
@pytest.mark.parametrize("tall", [False, True])
def test_a_deep_product_in_wide_tiles_is_right(products, tall):
    side = (1, 512, 1024) if tall else (1, 1024, 512)
    arena, (q, x, out) = matrices(products, (1, 1024, 1024), side, side)
    square, values = (part.tensor(arena).normal_().double() for part in (q, x))
    tiles = rectangle(1024, 128, 512)[-4:]  # the last rows only, for the interpreter's sake
    products.product(Product(q, x if tall else x.t, out.t if tall else out, tiles, applies=True))(arena).run()
    result, values = (out.tensor(arena).mT, values.mT) if tall else (out.tensor(arena), values)
    assert oracle.error(result[:, -128:], square[:, -128:] @ values) < 4e-4


@pytest.mark.interpreter
def test_a_split_product_is_about_as_exact_as_float32(products):
    arena, parts = matrices(products, *[(2, 256, 256)] * 6)
    exact = 100 * torch.randn(2, 2, 256, 256, device=products.device, dtype=torch.float64)
    for x, high, low in zip(exact, parts[:2], parts[2:4], strict=True):
        high.tensor(arena).copy_(x)
        low.tensor(arena).copy_(x - high.tensor(arena))
    a, b, a_low, b_low, out, out_low = parts
    product = Product(a, b, out, rectangle(256, 128, 256), a_low=a_low, b_low=b_low, out_low=out_low, scale=1e-3)
    products.product(replace(product, flush_every=128))(arena).run()
    result = out.tensor(arena).double() + out_low.tensor(arena)
    assert oracle.error(result, 1e-3 * exact[0] @ exact[1].mT) < 3e-6


@pytest.mark.interpreter
@pytest.mark.parametrize("size", [32, 64, 128])
def test_a_block_factor_whitens_an_ill_conditioned_block(kernels, size):
    arena, (high, low, out) = matrices(kernels, *[(2, 2 * size, 2 * size)] * 3)
    x = torch.randn(2, size, 3, device=kernels.device, dtype=torch.float64)
    a = torch.eye(size).to(x) + 4000 * x @ x.mT / size
    corner = [part.tensor(arena)[:, size:, size:] for part in (high, low, out)]
    corner[0].copy_(a)
    corner[1].copy_(a - corner[0])
    kernels.block_factor(BlockFactor(high, low, out, low, size, size, 256.0))(arena).run()
    w = (corner[2].double() + corner[1].double()) / 256
    assert torch.equal(w, w.tril())
    assert (w @ a @ w.mT - torch.eye(size).to(x)).abs().max() < 5e-3


@pytest.mark.interpreter
def test_every_listed_operation_gives_torchs_result(kernels):
    tx = fx.elementwise(every_operation)
    grads, params = torch.randn(2, 3000, device=kernels.device)
    used = {op.name for op in tx.plan(params).fusions[0].before[0].parts[0].formula.ops}
    assert used == set(OPERATIONS)
    assert "on kernels" in tx.explain(params)
    with fx.use_backend("torch"):
        expected = tx.update(grads, tx.init(params), params)[0]
    torch.testing.assert_close(tx.update(grads, tx.init(params), params)[0], expected, rtol=1e-5, atol=1e-4)


@pytest.mark.interpreter
def test_an_unlisted_operation_runs_on_torch_and_explain_says_so(kernels):
    tx = fx.elementwise(lambda update, state, leaf: (update.atan(), state), name="squash")
    x = torch.randn(9, device=kernels.device)
    assert "on torch operations because squash uses atan" in tx.explain(x)
    assert torch.equal(tx.update(x, tx.init(x))[0], x.atan())


@pytest.mark.interpreter
def test_blocks_of_very_different_size_end_on_one_scale(kernels):
    x = torch.randn(32, 1024, device=kernels.device)
    for small in (1e-5, 1e-12):  # just across a step of the blocks' exponents, and far below it
        rows = x * torch.where(torch.arange(32) < 16, 3e-5, small / 4).to(x)[:, None]
        assert oracle.error(fx.orthogonalize(rows), oracle.polar(rows, fx.HALLEY)) < 2e-3


@pytest.mark.interpreter
@pytest.mark.parametrize("shape", [(200, 130), (130, 200), (120, 70)])
def test_a_matrix_that_pads_to_a_square_still_works_on_its_short_side(kernels, shape):
    x = torch.randn(shape, device=kernels.device)
    assert oracle.error(fx.orthogonalize(x, schedule=fx.POLAR_EXPRESS), oracle.polar(x, fx.POLAR_EXPRESS)) < 0.01


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize("schedule", [fx.HALLEY, fx.POLAR_EXPRESS], ids=lambda s: s.name)
def test_a_long_thin_matrix_is_summed_in_parts(kernels, schedule):
    for shape in [(2, 20, 6300)] + [(2, 9000, 200), (1, 384, 131072)] * (kernels.device.type == "cuda"):
        steps = TiledPolar([(shape[0], *padded_shape(*shape[1:]), shape[1] > shape[2])], schedule).steps
        assert any(isinstance(step, SplitKSum) for step in steps)
        x = torch.randn(shape, device=kernels.device)
        assert oracle.error(fx.orthogonalize(x, schedule=schedule), oracle.polar(x, schedule)) < 0.01


@pytest.mark.interpreter
@pytest.mark.parametrize("shape", [(7, 3), (40, 20), (300, 128)])
def test_a_small_matrix_keeps_its_one_large_row(kernels, shape):
    x = torch.randn(shape, device=kernels.device)
    x[1:] *= 1e-3
    assert oracle.error(fx.orthogonalize(x)[0], oracle.polar(x, fx.HALLEY)[0]) < 5e-3


@pytest.mark.interpreter
@pytest.mark.parametrize("shape", [(200, 130), (800, 641)])
def test_one_large_row_leaves_the_error_small(kernels, shape):
    if kernels.device.type == "cpu" and shape[1] > 512:
        pytest.skip("too slow in the interpreter")
    x = torch.randn(shape, device=kernels.device)
    x[1:] *= 1e-3
    assert oracle.error(fx.orthogonalize(x), oracle.polar(x, fx.HALLEY)) < 4.5e-3


@pytest.mark.interpreter
def test_apply_updates_rounds_once_for_any_mix_of_dtypes(kernels):
    params = {str(t): torch.randn(5, 7, device=kernels.device).to(t) for t in (torch.float32, torch.bfloat16)}
    params["columns"] = torch.randn(8, 4, device=kernels.device).T
    updates = {name: torch.randn_like(p, dtype=torch.float32) for name, p in params.items()}
    expected = {name: (p + updates[name]).to(p.dtype) for name, p in params.items()}
    torch.testing.assert_close(fx.apply_updates(params, updates), expected, rtol=0, atol=0)
    fx.apply_updates_(params, updates)
    torch.testing.assert_close(params, expected, rtol=0, atol=0)
