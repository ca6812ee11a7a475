"""Hyperball, the trust ratio, AdaMuon and NorMuon by the long side."""

import pytest
import torch

import dmuon_fx as fx
import oracle
from recipes import adamuon, adamuon_oracle, hyperball_oracle
from trees import clone, first_update, random_like

QUICK = [(1.5, -0.5, 0.0)]  # a schedule of one step, since the interpreter is slow


def matrices(device):
    return {"wide": torch.randn(8, 24).to(device), "tall": torch.randn(20, 6).to(device)}


def assert_runs_in_buckets(tx, params, target):
    if target.gpu_kernels:
        assert "in its bucket" in tx.explain(params)
        assert "on torch operations" not in tx.explain(params)


@pytest.mark.interpreter
def test_hyperball_after_muon_keeps_each_matrix_on_its_own_sphere(target):
    views = {"qkv": fx.RowBlocks(8, 4)}
    tx = fx.chain(fx.momentum(), fx.newton_schulz(schedule=QUICK, matrices=views), fx.hyperball(0.1))
    params = {"qkv": torch.randn(12, 8), "experts": torch.randn(3, 6, 8) * torch.tensor([1.0, 0, 9])[:, None, None]}
    params = {path: x.to(target.device) for path, x in params.items()}

    def split(tree):
        return [*tree["qkv"].split([8, 4]), *tree["experts"]]

    state, oracles = tx.init(params), [(oracle.momentum(), hyperball_oracle(0.1)) for _ in split(params)]
    for _ in range(2):
        grads, before = random_like(params), clone(params)
        tx.step_(grads, state, params)
        for (direction, ball), grad, old, new in zip(oracles, *map(split, (grads, before, params)), strict=True):
            assert oracle.error(new - old, ball(oracle.polar(direction(grad), QUICK), old)) < target.tolerance
    assert_runs_in_buckets(tx, params, target)


def test_a_zero_matrix_grows_to_the_default_sphere_and_stays_on_it(target):
    tx, expect = fx.hyperball(0.3, zero_rms=0.5), hyperball_oracle(0.3, zero_rms=0.5)
    params = {"w": torch.zeros(4, 9, device=target.device)}
    state, grad, sizes = tx.init(params), torch.randn_like(params["w"]), []
    for sign in (0, 1, 1, 1, 1, -1):
        expected = params["w"] + expect(sign * grad, params["w"])
        tx.step_({"w": sign * grad}, state, params)
        assert oracle.error(params["w"], expected) < 1e-5
        sizes.append(params["w"].square().mean().sqrt().item())
    assert sizes == pytest.approx([0, 0.15, 0.3, 0.45, 0.5, 0.5], rel=1e-5)


@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-25, 1e30])
def test_hyperball_takes_updates_of_any_size(target, size):
    params = matrices(target.device)
    grads = random_like(params)
    updates = first_update(fx.hyperball(0.1), {path: size * x for path, x in grads.items()}, params)
    for path, x in params.items():
        expected = hyperball_oracle(0.1)(grads[path] * (size > 1e-30), x)
        torch.testing.assert_close(updates[path].double(), expected, rtol=0, atol=1e-6)


def test_a_tiny_hyperball_step_keeps_its_digits():
    params = matrices("cpu")
    grads = {path: x + torch.randn_like(x) for path, x in params.items()}  # half of it is along the parameter
    for path, update in first_update(fx.hyperball(1e-6), grads, params).items():
        assert oracle.error(update, hyperball_oracle(1e-6)(grads[path], params[path])) < 1e-5


@pytest.mark.parametrize(("dtype", "drift"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-3)])
def test_the_norm_does_not_drift(dtype, drift):
    tx, params = fx.hyperball(0.01), {"w": torch.randn(16, 32).to(dtype)}
    state, first = tx.init(params), clone(params)
    for _ in range(200):
        tx.step_(random_like(params), state, params)
    assert oracle.norm([params["w"]]) == pytest.approx(oracle.norm([first["w"]]), rel=drift)
    assert oracle.error(params["w"], first["w"]) == pytest.approx(0.01 * 200**0.5, rel=0.2)  # a random walk


def test_no_learning_rate_may_follow_hyperball():
    with pytest.raises(ValueError, match="Put hyperball last"):
        fx.chain(fx.hyperball(0.1), fx.scale_by_lr(0.1)).init(matrices("cpu"))


def test_the_trust_ratio_has_a_floor_and_passes_updates_at_zero_norms(target):
    params = {"both": [3.0, 4.0], "no_param": [0.0, 0.0], "no_update": [3.0, 4.0]}
    grads = {"both": [0.0, 2.0], "no_param": [0.0, 2.0], "no_update": [0.0, 0.0]}
    params, grads = ({k: torch.tensor(x, device=target.device) for k, x in y.items()} for y in (params, grads))
    for tx, expected in [
        (fx.scale_by_trust_ratio(trust_coefficient=0.1, eps=0.5), [0.4, 2, 0]),
        (fx.scale_by_trust_ratio(min_norm=4.0), [2.5, 2, 0]),
    ]:
        updates = first_update(tx, grads, params)
        assert [updates[path][1].item() for path in params] == pytest.approx(expected)


def test_scale_by_rms_equals_rmsprop():
    params = matrices("cpu")
    theirs, tx = clone(params), fx.chain(fx.scale_by_rms(0.9, 1e-3, eps_in_sqrt=False), fx.scale_by_lr(0.1))
    state, optimizer = tx.init(params), torch.optim.RMSprop(theirs.values(), 0.1, alpha=0.9, eps=1e-3)
    for _ in range(3):
        for x in theirs.values():
            x.grad = torch.randn_like(x)
        tx.step_({path: x.grad for path, x in theirs.items()}, state, params)
        optimizer.step()
    torch.testing.assert_close(params, theirs)


@pytest.mark.interpreter
def test_adamuon_equals_its_formula(target):
    tx, params = adamuon(0.1, 0.2, QUICK), matrices(target.device)
    state, oracles = tx.init(params), {path: adamuon_oracle(0.1, 0.2, QUICK) for path in params}
    for step in range(2):
        grads, before = random_like(params), clone(params)
        tx.step_(grads, state, params)
        for path, x in params.items():
            error = oracle.error(x - before[path], oracles[path](grads[path], before[path]))
            assert error < target.tolerance or step == 0  # the first step is a sign, which rounding may flip
    assert_runs_in_buckets(tx, params, target)


def test_normuon_by_the_long_side_goes_by_the_columns_of_a_wide_matrix(target):
    tx, params = fx.chain(fx.newton_schulz(), fx.normalize_rows(0.9, long_side=True)), matrices(target.device)
    state, wide, tall = tx.init(params), oracle.normalize_rows(0.9), oracle.normalize_rows(0.9)
    for _ in range(2):
        grads = random_like(params)
        updates, state = tx.update(grads, state, params)
        assert oracle.error(updates["wide"].T, wide(oracle.polar(grads["wide"].T, fx.HALLEY))) < target.tolerance
        assert oracle.error(updates["tall"], tall(oracle.polar(grads["tall"], fx.HALLEY))) < target.tolerance
