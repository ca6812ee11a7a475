"""The built-in transforms and combinators, beyond the contract."""

import math
import random

import pytest
import torch

import dmuon_fx as fx
import oracle
from operations import Operations
from trees import assert_identical, clone, first_update, random_like


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("seed", range(12))
def test_the_recipe_follows_the_oracle_for_random_settings_and_missing_gradients(seed):
    pick = random.Random(seed)
    lr, adamw_lr, decay, beta, limit = (pick.random() for _ in range(5))
    betas, nesterov = (pick.random(), pick.random()), pick.random() < 0.5
    scale = pick.choice(["match_rms_adamw", "original", "spectral", None])
    schedule = pick.choice([fx.HALLEY, fx.POLAR_EXPRESS, fx.YOU, fx.JORDAN, [(1.5, -0.5, 0.0)] * 7])
    options = {"nesterov": nesterov, "weight_decay": decay, "scale": scale, "schedule": schedule}
    tx = fx.chain(fx.segment_clip(limit), fx.muon(lr, adamw_lr=adamw_lr, momentum=beta, betas=betas, **options))

    segments = (["w0", "w1", "w2"], ["embed", "bias", "gain"])
    params = {path: normal(pick.randint(2, 12), pick.randint(2, 12)) for path in (*segments[0], "embed")}
    params |= {"bias": normal(5), "gain": normal()}
    steps = {path: oracle.muon(lr, beta=beta, **options) for path in segments[0]}
    steps |= {path: oracle.adamw(adamw_lr, betas, weight_decay=decay * (path == "embed")) for path in segments[1]}
    state, expected = tx.init(params), clone(params)
    for _ in range(6):
        grads = {path: g * 10 ** pick.uniform(-3, 1) for path, g in random_like(params).items() if pick.random() < 0.8}
        tx.step_(dict.fromkeys(params) | grads, state, params)
        for segment in segments:
            present = [path for path in segment if path in grads]
            coefficient = oracle.clip_coefficient([grads[path] for path in present], limit)
            for path in present:
                expected[path] += steps[path](coefficient * grads[path], expected[path])
    assert max(oracle.error(params[path], expected[path]) for path in params) < 1e-9


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-6)])
def test_adamw_equals_torchs(dtype, tolerance):
    ours = [normal(5, 3).to(dtype), normal(4).to(dtype)]
    theirs, tx = clone(ours), fx.adamw_update(1e-2)
    optimizer, state = torch.optim.AdamW(theirs, 1e-2), tx.init(ours)
    for step in range(20):
        grads = [torch.randn_like(ours[0]), torch.randn_like(ours[1]) if step % 3 else None]
        theirs[0].grad, theirs[1].grad = grads
        optimizer.step()
        tx.step_(grads, state, ours)
    assert max(map(oracle.error, ours, theirs)) < tolerance


@pytest.mark.interpreter
def test_a_global_clip_over_mixed_dtypes_equals_the_formula(target):
    dtypes = [torch.float16, torch.bfloat16, torch.float32]
    grads = [(300 * normal(size)).to(target.device, dtype) for size in (1, 77, 5000) for dtype in dtypes]
    tx = fx.segment_clip(2.0, segments="all")
    updates, state = tx.update(grads, tx.init(grads))
    assert fx.clip_stats(state)["all"]["norm"].item() == pytest.approx(oracle.norm(grads), rel=1e-6)
    for grad, update in zip(grads, updates, strict=True):
        assert update.dtype == torch.float32
        assert oracle.error(update, grad.double() * oracle.clip_coefficient(grads, 2.0)) < 1e-6


@pytest.mark.interpreter
@pytest.mark.parametrize("size", [1e20, 1e36])
def test_a_gradient_whose_square_overflows_is_clipped_not_skipped(size, target):
    tx, grads = fx.segment_clip(1.0), torch.full((4,), size, device=target.device)
    updates, state = tx.update(grads, tx.init(grads))
    assert state["skipped"] == 0
    assert oracle.error(updates, [0.5] * 4) < 1e-6


def test_each_segment_has_its_own_limit_and_none_only_measures():
    grads = {"a": {"x": torch.tensor([3.0]), "y": torch.tensor([4.0])}, "b": torch.tensor([12.0])}
    tx = fx.segment_clip({"first": 1.0, "second": None}, segments={"a": "first", "b": "second"})
    updates, state = tx.update(grads, tx.init(grads))
    stats = {label: [value.item() for value in record.values()] for label, record in fx.clip_stats(state).items()}
    assert stats == {"first": pytest.approx([5.0, 0.2]), "second": [12.0, 1.0]}
    assert (updates["a"]["y"].item(), updates["b"].item()) == pytest.approx((0.8, 12.0))


def test_clip_stats_survive_the_next_step():
    tx, params = fx.segment_clip(1.0, segments="all"), torch.zeros(1)
    state = tx.init(params)
    tx.step_(torch.tensor([3.0]), state, params)
    stats = fx.clip_stats(state)
    tx.step_(torch.tensor([7.0]), state, params)
    assert (stats["all"]["norm"], fx.clip_stats(state)["all"]["norm"]) == (3, 7)


@pytest.mark.interpreter
def test_a_clip_later_in_the_chain_measures_its_own_input(target):
    grads = torch.tensor([3.0, 4.0], device=target.device)
    update = first_update(fx.chain(fx.scale_by_lr(10.0), fx.segment_clip(5.0)), grads)
    assert oracle.error(update, [-3.0, -4.0]) < 1e-6


def test_a_guard_anywhere_protects_the_whole_chain_and_no_guard_passes_nan_on():
    grads = {"a": torch.tensor([math.nan]), "b": torch.ones(1)}
    late = fx.chain(fx.momentum(), fx.partition({"a": fx.chain(), "b": fx.skip_nonfinite()}, {"a": "a", "b": "b"}))
    updates, state = late.update(grads, late.init(grads))
    assert not any(x.any() for x in (*updates.values(), *state["momentum"]["m"].values()))
    assert first_update(fx.momentum(), grads)["a"].isnan().all()


def test_a_schedule_counts_from_zero_and_waits_out_skipped_steps():
    tx, params, seen = fx.chain(fx.skip_nonfinite(), fx.scale_by_lr(lambda step: step + 1)), torch.zeros(()), []
    state = tx.init(params)
    for grad in (1.0, math.inf, 1.0, 1.0):
        update, state = tx.update(torch.tensor(grad), state)
        seen.append(update.item())
    assert seen == [-1, 0, -2, -3]


@pytest.mark.interpreter
def test_a_frozen_leaf_ignores_later_stages_and_keeps_no_state(target):
    params = {path: torch.ones(2, device=target.device) for path in ("cold", "warm")}
    split = fx.partition({"cold": fx.freeze(), "warm": fx.chain()}, lambda path, leaf: path)
    tx = fx.chain(split, fx.adamw_update(0.5, weight_decay=1.0))
    state = tx.init(params)
    tx.step_(clone(params), state, params)
    assert params["cold"].tolist() == [1, 1]
    assert params["warm"].tolist() == pytest.approx([0, 0], abs=1e-5)
    assert list(state["scale_by_adam"]["m"]) == ["warm"]


def test_chains_nest_and_order_matters():
    decay, lr, grads, params = fx.add_decayed_weights(2.0), fx.scale_by_lr(3.0), torch.tensor(1.0), torch.tensor(5.0)
    assert first_update(fx.chain(fx.chain(decay), fx.chain(), fx.chain(lr)), grads, params) == -33
    assert first_update(fx.chain(lr, decay), grads, params) == 7


def test_a_label_tree_is_copied_so_that_later_edits_do_nothing():
    labels = {"w": "go"}
    tx = fx.partition({"go": fx.scale_by_lr(1.0), "stop": fx.freeze()}, labels)
    labels["w"] = "stop"
    assert first_update(tx, {"w": torch.tensor(2.0)})["w"] == -2


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bit_parameters_add_up_small_steps_the_same_way_in_both_interfaces(dtype, target):
    tx, pure = fx.scale_by_lr(1e-4), torch.ones(3, dtype=dtype, device=target.device)
    grads, written = torch.ones_like(pure), pure.clone()
    pure_state, written_state = tx.init(pure), tx.init(written)
    for _ in range(40):
        updates, pure_state = tx.update(grads, pure_state, pure)
        pure = fx.apply_updates(pure, updates)
        tx.step_(grads, written_state, written)
    assert_identical(pure, written)
    assert_identical(pure, torch.full_like(pure, 0.996))


def test_a_modules_parameters_build_no_graph_and_match_in_both_interfaces(target):
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, weight_decay=0.1))
    module = torch.nn.Linear(40, 48).to(target.device)
    params = dict(module.named_parameters())
    module(torch.randn(64, 40, device=target.device)).square().sum().backward()
    grads, written = {path: p.grad for path, p in params.items()}, clone(params)
    updates, state = tx.update(grads, tx.init(params), params)
    assert not (updates["weight"].requires_grad or state["momentum"]["m"]["weight"].requires_grad)
    fx.apply_updates_(params, updates)
    tx.step_(grads, tx.init(written), written)
    assert max(oracle.error(params[path], written[path]) for path in params) < 1e-5


def test_autograd_notices_that_a_step_wrote_a_parameter(target):
    tx, param = fx.scale_by_lr(0.1), torch.ones(3, device=target.device, requires_grad=True)
    loss = param.square().sum()
    tx.step_(torch.ones_like(param), tx.init(param), param)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_explain_names_the_leaves_and_stages():
    text = fx.chain(fx.segment_clip(1.0), fx.muon(0.1)).explain({"hidden": torch.ones(4, 8), "bias": torch.ones(4)})
    assert all(word in text for word in ("hidden", "bias", "segment_clip", "newton_schulz", "scale_by_adam"))


def test_a_schedule_that_both_branches_share_is_evaluated_once_a_step():
    calls, params = [], {"weight": torch.ones(3, 4), "bias": torch.ones(3)}
    scheduled, fixed = fx.muon(lambda step: calls.append(step) or 0.1), fx.muon(0.1)
    updates = [tx.update(params, tx.init(params), params)[0] for tx in (scheduled, fixed)]
    torch.testing.assert_close(*updates, rtol=0, atol=0)
    assert len(calls) == 1


def test_a_schedule_that_writes_to_its_argument_changes_no_count(target):
    def schedule(step):
        step += 1
        return step

    tx = fx.chain(fx.scale_by_lr(schedule), fx.scale_by_lr(lambda step: schedule(step)))
    params = torch.zeros(2, device=target.device)
    state = tx.init(params)
    for _ in range(3):
        tx.update(torch.ones_like(params), state)
        tx.step_(torch.ones_like(params), state, params)
    assert state["count"] == 3
    assert params.tolist() == [1 + 4 + 9] * 2


def _through_data(x):
    x.data.mul_(2)
    return x


def _through_detach(x):
    x.detach().mul_(2)
    return x


def _by_assignment(x):
    x.data = x * 2
    return x


def _seen_by_an_alias(x):
    alias = x.detach()
    x.mul_(2)
    return alias


@pytest.mark.interpreter
@pytest.mark.parametrize("double", [_through_data, _through_detach, _by_assignment, _seen_by_an_alias])
def test_a_rule_may_write_into_its_own_tensors_through_any_alias(double, target):
    tx, grads = fx.elementwise(lambda u, s, leaf: (double(u + 1), s)), torch.arange(3.0, device=target.device)
    assert first_update(tx, grads).tolist() == [2, 4, 6]


def test_a_rule_that_branches_on_the_device_takes_the_leafs_branch(target):
    def rule(update, state, leaf):
        one = torch.tensor(1.0, device=update.device)
        return update * (2 if update.is_cuda else 3) + one * (update.device.type == "cuda"), state

    update = first_update(fx.elementwise(rule), torch.full((2,), 5.0, device=target.device))
    assert update.tolist() == [11 if target.device == "cuda" else 15] * 2


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "every other column": lambda x: x.repeat_interleave(2, 1)[:, ::2],
}


@pytest.mark.interpreter
@pytest.mark.parametrize("layout", LAYOUTS)
def test_explain_says_where_the_step_really_runs(target, layout):
    tx, param = fx.muon(0.1), LAYOUTS[layout](torch.randn(6, 10, device=target.device))
    said = tx.explain({"w": param})
    with Operations() as ran:
        tx.step_({"w": torch.randn_like(param)}, tx.init({"w": param}), {"w": param})
    assert bool(ran.stepped) == (target.backend == "torch" or "apply], on torch operations" in said)
    assert ("apply], on kernels" in said) == (target.backend != "torch" and layout != "every other column")
