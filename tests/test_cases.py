"""Inputs that have broken Muon optimizers. `NS` is the JORDAN schedule with no shape scale, and `D` is diag(3, 4)."""

import optree
import pytest
import torch

import dmuon_fx as fx
import oracle
from trees import assert_identical, clone, first_update, random_like

D = torch.diag(torch.tensor([3.0, 4.0]))
NS_OF_D = torch.diag(torch.tensor([0.722876, 1.119204]))
NS = fx.newton_schulz(schedule=fx.JORDAN)
RECIPE = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, weight_decay=0.1))
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def model(device, dtype=torch.float32):
    return {"weight": torch.randn(6, 10).to(device, dtype), "bias": torch.randn(6).to(device, dtype)}


def matrix(rows, cols, device):
    return oracle.with_spectrum(rows, cols).to(device, torch.float32)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (D, NS_OF_D),
        (torch.eye(2), 1.108111 * torch.eye(2)),
        (torch.eye(4), 0.765439 * torch.eye(4)),
        (torch.ones(2, 8), torch.full((2, 8), 0.696436 / 4)),
    ],
)
def test_the_package_and_the_oracle_give_the_known_values(x, expected):
    assert oracle.error(oracle.polar(x, fx.JORDAN), expected) < 1e-6
    assert oracle.error(fx.orthogonalize(x.double(), schedule=fx.JORDAN), expected) < 1e-6


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_update_leaves_every_argument_bit_identical(dtype, nesterov, target):
    tx, params = fx.muon_update(0.1, nesterov=nesterov, weight_decay=0.1), {"w": matrix(6, 10, target.device).to(dtype)}
    state = tx.init(params)
    for _ in range(2):
        arguments = (random_like(params), state, params)
        before = clone(arguments)
        _, state = tx.update(*arguments)
        assert_identical(arguments, before)


@pytest.mark.interpreter
def test_the_result_does_not_depend_on_the_scale(target):
    grads = {f"1e{power}": D.to(target.device) * 10.0**power for power in (-40, -30, -12, -6, 0, 6, 12, 30, 37)}
    if target.device == "cuda":
        del grads["1e-40"]  # subnormal, which a GPU may read as zero
    for path, update in first_update(NS, grads).items():
        assert oracle.error(update, NS_OF_D) < target.tolerance, path


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [(torch.float16, [2.0**-24, 2.0**13]), (torch.bfloat16, [2.0**-126, 2.0**125]), (torch.float64, [1e-300, 1e300])],
    ids=str,
)
def test_scale_invariance_holds_over_each_dtypes_range(dtype, scales, target):
    grads = [(D.double() * scale).to(target.device, dtype) for scale in scales]
    for update in first_update(NS, grads):
        assert oracle.error(update, NS_OF_D) < target.tolerance


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_zero_gradients_give_a_zero_update_and_finite_state(dtype, target):
    tx, params = fx.chain(fx.segment_clip(1.0), fx.muon(0.1)), model(target.device, dtype)
    params["large"] = torch.randn(40, 48).to(target.device, dtype)
    updates, state = tx.update(optree.tree_map(torch.zeros_like, params), tx.init(params), params)
    assert not any(update.any() for update in updates.values())
    assert all(value.isfinite().all() for value in optree.tree_leaves(state))
    assert state["skipped"] == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_zero_gradients_give_a_finite_derivative(dtype):
    # AdamW's true slope at zero is lr / eps, which float16 cannot hold at the default eps.
    tx, params = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, eps=1e-4)), model("cpu", dtype)

    def total(grads):
        return sum(update.sum() for update in first_update(tx, grads, params).values())

    derivative = torch.func.grad(total)(optree.tree_map(torch.zeros_like, params))
    assert derivative["bias"].isfinite().all()
    assert not derivative["weight"].any()


@pytest.mark.interpreter
@pytest.mark.parametrize(("path", "poison"), [("weight", torch.inf), ("bias", torch.nan)])
def test_a_nonfinite_step_leaves_no_trace_but_its_count(path, poison, target):
    start = model(target.device)
    first, bad, second = (random_like(start) for _ in range(3))
    bad[path].view(-1)[-1] = poison

    def run(*gradients):
        params = clone(start)
        state = RECIPE.init(params)
        for grads in gradients:
            RECIPE.step_(grads, state, params)
        return state.pop("skipped").item(), params, state

    broken, unbroken = run(first, bad, second), run(first, second)
    assert (broken[0], unbroken[0]) == (1, 0)
    assert_identical(broken[1:], unbroken[1:])
    assert not any(update.any() for update in first_update(RECIPE, bad, start).values())


@pytest.mark.parametrize("make", [fx.muon_update, fx.adamw_update])
def test_decay_adds_up_in_bfloat16(make, target):
    tx, params = make(1e-3, weight_decay=0.1), torch.ones(2, 2, dtype=torch.bfloat16, device=target.device)
    state, zero = tx.init(params), torch.zeros_like(params)
    for _ in range(1000):
        tx.step_(zero, state, params)
    assert (params.float() - 0.9048).abs().max() < 2**-8


@pytest.mark.parametrize(("scale", "factor"), [("original", 5.3333), ("match_rms_adamw", 3.2)])
def test_a_convolution_is_scaled_by_its_flattened_sides(scale, factor, target):
    flat = matrix(256, 9, target.device)
    update = first_update(fx.muon_update(1.0, scale=scale, schedule=fx.JORDAN), flat.reshape(256, 1, 3, 3))
    assert oracle.error(update.reshape(256, 9), -factor * oracle.polar(flat, fx.JORDAN)) < target.tolerance


@pytest.mark.interpreter
def test_leaves_of_one_shape_do_not_mix(target):
    grads = [1e-3 * matrix(40, 48, target.device), 1e3 * matrix(40, 48, target.device)]
    for grad, update in zip(grads, first_update(NS, grads), strict=True):
        assert oracle.error(update, oracle.polar(grad, fx.JORDAN)) < target.tolerance


def test_fused_weights_move_as_separate_leaves(target):
    sizes = (2048, 2048, 256, 256)
    blocks = [10.0**i * matrix(rows, 64, target.device) for i, rows in enumerate(sizes)]
    update = first_update(fx.muon_update(1.0, matrices=fx.RowBlocks(*sizes)), torch.cat(blocks))
    for block, part in zip(blocks, update.split(sizes), strict=True):
        assert oracle.error(part, oracle.muon(1.0, fx.HALLEY)(block, block)) < target.tolerance


def test_blocks_that_do_not_add_up_are_refused_at_init():
    with pytest.raises(ValueError, match=r"'qkv'.*add up to 4352 rows, not 4608"):
        fx.muon(1.0, matrices={"qkv": fx.RowBlocks(2048, 2048, 256)}).init({"qkv": torch.empty(4608, 4)})


@pytest.mark.interpreter
def test_each_block_is_normalised_by_itself(target):
    eye = torch.eye(2, device=target.device)
    update = first_update(fx.newton_schulz(schedule=fx.JORDAN, matrices=fx.RowBlocks(2, 2)), torch.cat([10 * eye, eye]))
    assert oracle.error(update, 1.108111 * torch.cat([eye, eye])) < target.tolerance


@pytest.mark.interpreter
def test_one_segment_does_not_starve_another(target):
    tx = fx.segment_clip(1.0)
    grads = {"weight": 1e-4 * D.to(target.device), "bias": torch.tensor([5e7], device=target.device)}
    updates, state = tx.update(grads, tx.init(grads))
    stats = fx.clip_stats(state)
    assert stats["muon"]["coefficient"] == 1
    assert stats["adamw"]["coefficient"].item() == pytest.approx(2e-8, rel=1e-6, abs=0)
    assert torch.equal(updates["weight"], grads["weight"])
    assert updates["bias"].item() == pytest.approx(1.0)


@pytest.mark.interpreter
@pytest.mark.parametrize(("unused", "used"), [("weight", "bias"), ("bias", "weight")])
def test_an_unused_parameter_keeps_its_value_and_state(unused, used, target):
    def entries(state):
        paths, values, _ = optree.tree_flatten_with_path(state)
        return [value for path, value in zip(paths, values, strict=True) if path[-1] == unused]

    params = model(target.device)
    state = RECIPE.init(params)
    RECIPE.step_(random_like(params), state, params)
    grads, before, old_entries = {**random_like(params), unused: None}, clone(params), clone(entries(state))
    assert RECIPE.update(grads, state, params)[0][unused] is None
    RECIPE.step_(grads, state, params)
    assert old_entries
    assert_identical((params[unused], entries(state)), (before[unused], old_entries))
    assert not torch.equal(params[used], before[used])


def test_odd_shapes_and_unaligned_views_give_the_oracles_result(target):
    def at_odd_offset(x):
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)

    shapes = [(257, 1001), (1001, 257), (4, 1000), (1, 33), (33, 1), (1, 1), (64, 128)]
    aligned = [matrix(*shape, target.device) for shape in shapes]
    tx = fx.muon_update(1.0)
    for layout in (torch.clone, at_odd_offset, lambda x: x.T.contiguous().T):
        params = [layout(torch.zeros_like(grad)) for grad in aligned]
        tx.step_([layout(grad) for grad in aligned], tx.init(params), params)
        for grad, param in zip(aligned, params, strict=True):
            assert oracle.error(param, oracle.muon(1.0, fx.HALLEY)(grad, param)) < target.tolerance, grad.shape


def test_the_same_step_is_bit_identical_a_hundred_times(target):
    rows = 384 if target.device == "cuda" else 24
    shapes = {"wide": (rows, 3 * rows), "tall": (3 * rows, rows), "embed": (1001, rows), "bias": (rows,)}
    grads = {path: torch.randn(shape, device=target.device) for path, shape in shapes.items()}
    params = random_like(grads)
    arguments = (grads, RECIPE.init(params), params)
    first = optree.tree_leaves(RECIPE.update(*arguments))
    for _ in range(100):
        assert all(map(torch.equal, optree.tree_leaves(RECIPE.update(*arguments)), first))


@pytest.mark.parametrize("live", ["rebuilt", "tensor", "schedule"])
def test_a_changed_lr_or_decay_applies_at_once(live, target):
    # Enough steps on the same tensors for a graph to be captured, before the values change.
    values = torch.tensor([[0.1, 0.1]] * 6 + [[0.3, 0.1], [0.3, 2.0], [0.0, 2.0], [0.2, 0.0]], device=target.device)
    held = values[0].clone()
    tx = {
        "rebuilt": fx.muon(0.1, weight_decay=0.1),
        "tensor": fx.muon(held[0], weight_decay=held[1]),
        "schedule": fx.muon(lambda step: values[:, 0].take(step), weight_decay=lambda step: values[:, 1].take(step)),
    }[live]
    params, grads = {"w": torch.randn(40, 48, device=target.device)}, {"w": matrix(40, 48, target.device)}
    state = tx.init(params)
    for row in values:
        lr, decay = held.copy_(row).tolist()
        tx = fx.muon(lr, weight_decay=decay) if live == "rebuilt" else tx
        before = params["w"].clone()
        tx.step_(grads, state, params)
        expected = oracle.muon(lr, fx.HALLEY, weight_decay=decay)(grads["w"], before)
        assert oracle.error(params["w"] - before, expected) < target.tolerance


@pytest.mark.parametrize("setting", ["autocast", "matmul precision", "default device", "default dtype"])
def test_global_settings_do_not_change_the_result(setting, target):
    params = {"weight": torch.randn(64, 256, device=target.device), "bias": torch.randn(64, device=target.device)}
    grads = random_like(params)
    expected = first_update(RECIPE, grads, params)
    precision = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("medium" if setting == "matmul precision" else precision)
        torch.set_default_dtype(torch.bfloat16 if setting == "default dtype" else torch.float32)
        with (
            torch.autocast(target.device, torch.bfloat16, enabled=setting == "autocast"),
            torch.device({"cpu": "meta", "cuda": "cuda"}[target.device] if setting == "default device" else "cpu"),
        ):
            # Other paths, so that the plan too is made under the setting.
            actual = first_update(RECIPE, {setting: grads}, {setting: params})[setting]
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.set_default_dtype(torch.float32)
    assert max(oracle.error(actual[path], expected[path]) for path in params) < 1e-4


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16], ids=str)
def test_an_expert_without_gradients_stops_while_one_with_tiny_gradients_does_not(state_dtype, target):
    lr, params = 1e-3, {"experts.w": torch.randn(2, 64, 32).to(target.device) * 0.02}
    tx, grad = fx.muon(lr, state_dtype=state_dtype), torch.stack([matrix(64, 32, target.device) for _ in range(2)])
    state, grad = tx.init(params), grad / grad.square().mean().sqrt()
    tx.step_({"experts.w": grad * 1e-3 * torch.tensor([1, 1e-9]).to(grad).view(2, 1, 1)}, state, params)
    grads = {"experts.w": torch.stack([0 * grad[0], 1e-12 * grad[1]])}
    for _ in range(300):
        tx.step_(grads, state, params)
    idle, tiny = tx.update(grads, state, params)[0]["experts.w"]
    assert not idle.any()
    assert params["experts.w"][0].square().mean().sqrt() < 0.056  # where torch.optim.Muon's ends
    assert oracle.error(tiny, oracle.muon(lr, fx.HALLEY)(grad[1], grad[1])) < 0.02 + target.tolerance


def test_momentum_keeps_its_derivative_where_gradient_and_moment_are_zero():
    tx, zero = fx.momentum(0.5, nesterov=False), torch.zeros(())

    def second_update(first):
        return tx.update(zero, tx.update(first, tx.init(zero))[1])[0]

    assert torch.func.grad(second_update)(zero) == 0.5


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1e21, 2e38, torch.finfo(torch.float32).max])
def test_huge_finite_gradients_leave_finite_state_and_weights(size, state_dtype, target):
    tx, params = fx.muon(0.1, state_dtype=state_dtype), model(target.device)
    state, grads, before = tx.init(params), {path: x.sign() * size for path, x in params.items()}, clone(params)
    for _ in range(3):
        tx.step_(grads, state, params)
    assert state["skipped"] == 0
    assert all(x.isfinite().all() for x in optree.tree_leaves((state, params)))
    assert oracle.error(params["bias"] - before["bias"], -0.3 * before["bias"].sign()) < 1e-2
    expected = 3 * oracle.muon(0.1, fx.HALLEY)(before["weight"].sign(), before["weight"])
    assert oracle.error(params["weight"] - before["weight"], expected) < target.tolerance


@pytest.mark.interpreter
@pytest.mark.parametrize("tx", [fx.momentum(), fx.scale_by_adam()], ids=["momentum", "adam"])
def test_without_a_guard_an_infinite_gradient_is_not_hidden(tx, target):
    update = first_update(tx, torch.tensor([torch.inf, 1.0], device=target.device))
    assert update.isfinite().tolist() == [False, True]


@pytest.mark.parametrize("size", [1e21, 2e38])
def test_huge_gradients_behind_a_clip_take_the_step_of_clipped_ones(size, target):
    params = model(target.device)
    signs = {path: x.sign() for path, x in params.items()}
    updates, state = RECIPE.update({path: x * size for path, x in signs.items()}, RECIPE.init(params), params)
    expected = RECIPE.update(signs, RECIPE.init(params), params)
    assert state["skipped"] == 0
    assert oracle.error(state["momentum"]["m"]["weight"], expected[1]["momentum"]["m"]["weight"]) < 1e-4
    assert max(oracle.error(updates[path], expected[0][path]) for path in params) < target.tolerance
