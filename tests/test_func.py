"""torch.func and forward AD through whole steps. Derivatives are checked against finite differences in float64."""

import optree
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import dmuon_fx as fx
import oracle
from operations import Operations

SHAPES = {"wide": (3, 5), "tall": (4, 3), "bias": (4,)}
# lr, momentum, weight decay, max_norm, both betas and eps, then a factor on the gradients and one on the parameters.
POINT = [0.05, 0.9, 0.1, 0.5, 0.8, 0.95, 1e-3, 1.0, 1.0]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def random_tree(device, *batch, dtype=torch.float64):
    return {name: torch.randn(*batch, *shape, dtype=dtype).to(device) for name, shape in SHAPES.items()}


def training(device, schedule=fx.HALLEY, spoil=None):
    """The loss after two steps, as a function of a point like POINT. `spoil` replaces the first step's gradients."""
    start, targets = random_tree(device), random_tree(device)

    def run(point):
        lr, beta, decay, max_norm, beta1, beta2, eps, grad_factor, param_factor = point.unbind()
        muon = fx.muon(
            lambda step: lr / (1 + step),
            momentum=beta,
            weight_decay=decay,
            betas=(beta1, beta2),
            eps=eps,
            schedule=schedule,
        )
        tx = fx.chain(fx.segment_clip(max_norm), muon)
        params = {name: value * param_factor for name, value in start.items()}
        state = tx.init(params)
        for step in range(2):
            grads = {name: params[name] - grad_factor * targets[name] for name in params}
            if spoil and step == 0:
                grads = optree.tree_map(spoil, grads)
            updates, state = tx.update(grads, state, params)
            params = fx.apply_updates(params, updates)
        return sum((params[name] - targets[name]).square().sum() for name in params)

    return run, torch.tensor(POINT, dtype=torch.float64, device=device)


def differences(fn, point, h=1e-6):
    steps = h * torch.eye(len(point), dtype=point.dtype, device=point.device)
    return torch.stack([(fn(point + step) - fn(point - step)) / (2 * h) for step in steps])


def by_forward_ad(fn, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, tangent))).tangent


def by_autograd(fn, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(fn(x), x)[0]


def assert_all_first_derivatives_match(fn, point):
    expected, direction = differences(fn, point), torch.randn_like(point)
    for actual in (grad(fn)(point), jacfwd(fn)(point), by_autograd(fn, point)):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    for actual in (jvp(fn, (point,), (direction,))[1], by_forward_ad(fn, point, direction)):
        torch.testing.assert_close(actual, expected @ direction, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("schedule", [fx.HALLEY, fx.POLAR_EXPRESS], ids=lambda schedule: schedule.name)
def test_first_derivatives_of_training_equal_finite_differences(device, schedule):
    assert_all_first_derivatives_match(*training(device, schedule))


def test_derivatives_through_a_step_on_zero_gradients_equal_finite_differences(device):
    assert_all_first_derivatives_match(*training(device, spoil=lambda g: g * 0))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_derivatives_through_a_skipped_step_equal_finite_differences(device, bad):
    assert_all_first_derivatives_match(*training(device, spoil=lambda g: g + bad))


@pytest.mark.parametrize("spoil", [None, lambda g: g * 0], ids=["random", "zero"])
def test_second_derivatives_in_every_nesting_equal_finite_differences(device, spoil):
    fn, point = training(device, spoil=spoil)
    expected = differences(grad(fn), point)
    for second in (hessian(fn), jacrev(jacrev(fn)), jacrev(jacfwd(fn)), jacfwd(jacfwd(fn))):
        assert oracle.error(second(point), expected) < 1e-4


def test_vmap_nests_with_grad_in_either_order(device):
    fn, point = training(device)
    points = point * (1 - 0.1 * torch.rand(3, len(point)).to(device))
    expected = torch.stack([differences(fn, point) for point in points])
    assert oracle.error(vmap(grad(fn))(points), expected) < 1e-5
    assert oracle.error(grad(lambda points: vmap(fn)(points).sum())(points), expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_derivatives_at_zero_gradients_are_finite_and_zero_for_matrices(device, dtype):
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(0.01, eps=1e-4))
    params = random_tree(device, dtype=dtype)
    zeros, ones = (optree.tree_map(fill, params) for fill in (torch.zeros_like, torch.ones_like))

    def updates(grads):
        return tx.update(grads, tx.init(params), params)[0]

    backward = grad(lambda grads: sum(update.sum() for update in updates(grads).values()))(zeros)
    for derivative in (backward, jvp(updates, (zeros,), (ones,))[1]):
        assert not derivative["wide"].any() and not derivative["tall"].any()
        assert derivative["bias"].isfinite().all()


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (2, 3, 2), (2, 20)], ids=str)
def test_orthogonalize_passes_gradcheck(device, shape):
    x = torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()
    assert torch.autograd.gradcheck(fx.orthogonalize, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(fx.orthogonalize, x, check_fwd_over_rev=True, fast_mode=True)


def test_a_backward_pass_solves_nothing_and_agrees_with_forward_mode_to_the_third_order(device):
    x, direction, weights = torch.randn(3, 4, 7, dtype=torch.float64).to(device)
    t = x.new_zeros(())

    def loss(t):
        return (fx.orthogonalize(x + t * direction) * weights).sum()

    backward = forward = loss
    for _ in range(3):
        backward, forward = torch.func.grad(backward), torch.func.jacfwd(forward)
        assert oracle.error(backward(t), forward(t)) < 1e-7
    value = loss(t.requires_grad_())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
        value.backward()
    operations = {event.name for event in recording.events()}
    assert "aten::bmm" in operations
    assert "aten::linalg_solve_triangular" not in operations


@pytest.mark.interpreter
def test_a_vmap_ensemble_equals_the_oracle_and_skips_only_the_spoilt_member(target):
    params, grads = (random_tree(target.device, 3, dtype=torch.float32) for _ in range(2))
    grads["bias"][1, 0] = torch.inf
    rates = torch.tensor([0.1, 0.2, 0.3], device=target.device)

    def step(lr, params, grads):
        tx = fx.muon(lr, weight_decay=0.1)
        return tx.update(grads, tx.init(params), params)

    updates, state = vmap(step)(rates, params, grads)
    assert state["skipped"].tolist() == [0, 1, 0]
    assert not any(update[1].any() for update in updates.values())
    for i in (0, 2):
        for name in SHAPES:
            lr = rates[i].item()
            rule = oracle.adamw(lr, weight_decay=0) if name == "bias" else oracle.muon(lr, fx.HALLEY, weight_decay=0.1)
            assert oracle.error(updates[name][i], rule(grads[name][i], params[name][i])) < target.tolerance


@pytest.mark.interpreter
def test_nested_vmaps_over_any_dimensions_make_one_plain_batch(target):
    x = torch.stack([oracle.with_spectrum(40, 48) for _ in range(6)]).view(2, 3, 40, 48).float().to(target.device)
    with Operations() as ran:
        result = vmap(vmap(fx.orthogonalize, in_dims=2), in_dims=1)(x.permute(2, 0, 3, 1))
    assert ran.shapes("orthogonalize") == [(6, 40, 48)]
    assert oracle.error(result, oracle.polar(x, fx.HALLEY)) < target.tolerance


def test_a_derivative_that_passes_by_the_matrices_leaves_them_on_the_plain_route(device):
    x, lr = torch.randn(2, 3, 4, dtype=torch.float64).to(device), torch.tensor(0.5, dtype=torch.float64, device=device)

    def fn(lr):
        return vmap(lambda x: (lr * fx.orthogonalize(x)).sum())(x).sum()

    with Operations() as ran:
        derivatives = grad(fn)(lr), jvp(fn, (lr,), (lr * 2,))[1], by_forward_ad(fn, lr, lr * 2)
    for derivative in derivatives:
        assert oracle.error(derivative, oracle.polar(x, fx.HALLEY).sum()) < 1e-8
    assert ran.shapes("orthogonalize") == [x.shape] * 3


def test_an_outer_derivative_is_kept_when_the_inner_transform_passes_by(device):
    base, weights = torch.randn(2, 2, 3, 4, dtype=torch.float64).to(device)
    point, one = torch.randn(4, dtype=torch.float64).to(device), torch.ones((), dtype=torch.float64, device=device)

    def inner(point):
        return lambda factor: (factor * vmap(fx.orthogonalize)(base + point) * weights).sum()

    assert_all_first_derivatives_match(lambda point: grad(inner(point))(one), point)
    by_jvp = lambda point: jvp(inner(point), (one,), (one,))[1]  # noqa: E731
    for derivative in (grad(by_jvp), jacfwd(by_jvp)):
        assert oracle.error(derivative(point), differences(by_jvp, point)) < 1e-5


def test_small_matrices_of_several_shapes_are_differentiated_as_one_batch(device):
    shapes = {"wide": (3, 9), "tall": (6, 4), "experts": (2, 5, 5), "conv": (2, 3, 2, 1)}
    grads = {name: torch.randn(shape, dtype=torch.float64).to(device) for name, shape in shapes.items()}
    tangents, tx = optree.tree_map(torch.randn_like, grads), fx.newton_schulz()
    with Operations() as ran:
        updates, derivatives = jvp(lambda grads: tx.update(grads, tx.init(grads))[0], (grads,), (tangents,))
    assert set(ran.shapes("bmm")) == {(5, 5, 5), (5, 5, 9)}
    for name, g in grads.items():
        shape = (2, 6) if name == "conv" else g.shape
        below, at, above = (oracle.polar((g + h * tangents[name]).view(shape), fx.HALLEY) for h in (-1e-6, 0, 1e-6))
        assert oracle.error(updates[name].reshape(shape), at) < 1e-8
        assert oracle.error(derivatives[name].reshape(shape), (above - below) / 2e-6) < 1e-3


@pytest.mark.gpu
def test_a_meta_gradient_and_an_ensemble_never_wait_for_the_device():
    fn, point = training("cuda")
    point, points = point.float(), torch.stack([point, point / 2])
    expected = grad(fn)(point), vmap(fn)(points)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = grad(fn)(point), vmap(fn)(points)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)


@pytest.mark.interpreter
@pytest.mark.parametrize("tracked", ["gradient", "state"])
def test_a_tensor_that_comes_to_require_grad_is_differentiated(target, tracked):
    tx, grads = fx.momentum(0.5, nesterov=False), {"w": torch.ones(3, device=target.device)}
    state = tx.init(grads)
    assert not tx.update(grads, state)[0]["w"].requires_grad
    x, slope = (grads["w"], 1.0) if tracked == "gradient" else (state["momentum"]["m"]["w"], 0.5)
    x.requires_grad_()
    assert torch.autograd.grad(tx.update(grads, state)[0]["w"].sum(), x)[0].tolist() == [slope] * 3
