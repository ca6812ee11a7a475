"""Which gradients are None is data of one step: any pattern is right, and a new one plans nothing."""

import random

import pytest
import torch

import dmuon_fx as fx
import oracle
from trees import assert_identical, clone


def layers(device):
    shapes = {f"{i}.{name}": shape for i in range(4) for name, shape in (("weight", (6, 8)), ("bias", (6,)))}
    return {path: torch.randn(shape).to(device) for path, shape in shapes.items()}


def some_gradients(params, pick):
    def gradient(x):
        return (oracle.with_spectrum(*x.shape) if x.ndim == 2 else torch.randn(x.shape)).to(x)

    return {path: gradient(x) if pick.random() < 0.6 else None for path, x in params.items()}


@pytest.mark.parametrize("call", ["step_", "update", "update without params", "update_"])
def test_new_patterns_follow_the_oracle_and_ask_the_label_function_nothing(call, target):
    asked, pick, params = [], random.Random(0), layers(target.device)

    def labels(path, leaf):
        asked.append(path)
        return "muon" if leaf.ndim == 2 else "adamw"

    tx = fx.chain(fx.segment_clip(1.0, segments="all"), fx.muon(0.1, labels=labels))
    rules = {p: oracle.muon(0.1, fx.HALLEY) if "weight" in p else oracle.adamw(0.1, weight_decay=0) for p in params}
    state = tx.init(params)
    asked.clear()
    for _ in range(12):
        grads, before = some_gradients(params, pick), clone(params)
        scale = oracle.clip_coefficient([g for g in grads.values() if g is not None], 1.0)
        expected = {path: rules[path](scale * g, params[path]) for path, g in grads.items() if g is not None}
        if call == "step_":
            tx.step_(grads, state, params)
        elif call == "update_":
            tx.update_(grads, state, params)
            fx.apply_updates_(params, grads)
        else:
            updates, state = tx.update(grads, state, params if call == "update" else None)
            assert {path for path, update in updates.items() if update is not None} == set(expected)
            fx.apply_updates_(params, updates)
        for path in params:
            if path in expected:
                assert oracle.error(params[path] - before[path], expected[path]) < target.tolerance, path
            else:
                assert_identical(params[path], before[path])
    assert not asked


@pytest.mark.interpreter
def test_a_gradient_that_first_comes_late_may_have_any_dtype_and_strides(target):
    tx, params = fx.scale_by_lr(1.0), {path: torch.zeros(4, 6, device=target.device) for path in "abc"}
    state, grad = tx.init(params), torch.arange(24.0, device=target.device).view(4, 6)
    transposed, half = grad.T.contiguous().T, grad.bfloat16()
    for grads in [(grad, None, None), (None, transposed, None), (grad, None, half), (None, transposed, half)]:
        tx.step_(dict(zip("abc", grads, strict=True)), state, params)
    tx.step_({"a": half, "b": grad, "c": transposed}, state, params)
    assert_identical(params, dict.fromkeys("abc", -3 * grad))


def test_a_late_gradient_is_checked_like_a_first_one():
    tx, params = fx.scale_by_lr(1.0), {"a": torch.zeros(3), "b": torch.zeros(3), "c": None}
    state = tx.init(params)
    tx.step_({"a": torch.ones(3), "b": None, "c": None}, state, params)
    with pytest.raises(ValueError, match=r"'b' is \(1,\)"):
        tx.step_({"a": None, "b": torch.ones(1), "c": None}, state, params)
    with pytest.raises(ValueError, match="'c' is a tensor but its parameter is None"):
        tx.step_({"a": None, "b": None, "c": torch.ones(3)}, state, params)


def test_a_frozen_parameter_moves_once_it_has_a_gradient(target):
    params = {path: torch.nn.Parameter(torch.zeros(3, device=target.device), requires_grad=False) for path in "ab"}
    tx, one = fx.chain(fx.momentum(0.0), fx.scale_by_lr(1.0)), torch.ones(3, device=target.device)
    state = tx.init(params)
    for grads in ({"a": one, "b": None}, {"a": None, "b": one}, {"a": one, "b": one.clone()}, {"a": one, "b": None}):
        tx.step_(grads, state, params)
    assert [params[path][0].item() for path in "ab"] == [-3, -2]


@pytest.mark.interpreter
def test_a_norm_after_momentum_leaves_out_the_leaves_without_a_gradient(target):
    params = {"a": torch.ones(9, device=target.device), "b": torch.ones(4, device=target.device)}
    tx = fx.chain(fx.momentum(0.5, nesterov=False), fx.segment_clip(None, segments="all"))
    _, state = tx.update(params, tx.init(params), params)
    _, state = tx.update({"a": params["a"], "b": None}, state, params)
    assert fx.clip_stats(state)["all"]["norm"].item() == pytest.approx(3 * 1.5)
