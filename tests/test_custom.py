"""Users' own stages."""

import optree
import pytest
import torch

import dmuon_fx as fx
import oracle
from trees import clone, first_update


@pytest.mark.interpreter
def test_a_rule_sees_its_parameter_count_shape_and_keywords(target):
    def rule(update, state, leaf, gain, flip):
        return (-1 if flip else 1) * gain * (update + leaf.param * leaf.count) / leaf.shape.numel(), state

    tx = fx.elementwise(rule, gain=lambda step: 2.0 + step, flip=True)
    params = [torch.full((size,), 3.0, device=target.device) for size in (2, 4)]
    grads, state = [torch.ones_like(p) for p in params], tx.init(params)
    for expected in (-2.0, -12.0):
        updates, state = tx.update(grads, state, params)
        assert [update.sum().item() for update in updates] == pytest.approx([expected] * 2)


@pytest.mark.interpreter
@pytest.mark.parametrize("in_place", [False, True])
def test_state_that_copies_an_input_does_not_follow_later_writes_to_it(in_place, target):
    def rule(update, state, leaf):
        return state["grad"] + state["param"], {"grad": update, "param": leaf.param}

    tx = fx.elementwise(rule, state=["grad", "param"])
    grads, params = torch.full((2,), 1.0, device=target.device), torch.full((2,), 10.0, device=target.device)
    state = tx.init(params)
    if in_place:
        tx.step_(grads, state, params)
    else:
        _, state = tx.update(grads, state, params)
    assert tx.update(grads.zero_(), state, params.zero_())[0].tolist() == [11, 11]


def test_writing_to_an_update_does_not_reach_the_state():
    tx, grads = fx.momentum(nesterov=False), {"w": torch.ones(2)}
    updates, state = tx.update(grads, tx.init(grads))
    updates["w"].zero_()
    assert state["momentum"]["m"]["w"].tolist() == [1, 1]


def test_state_is_stored_in_its_own_dtype_and_read_in_the_updates():
    def rule(update, state, leaf):
        assert state["m"].dtype == update.dtype == torch.float32
        return update, {"m": state["m"] + update}

    tx, grads = fx.elementwise(rule, state={"m": torch.bfloat16}), {"w": torch.ones(2, dtype=torch.float16)}
    m = tx.update(grads, tx.init(grads))[1]["rule"]["m"]["w"]
    assert (m.dtype, m.tolist()) == (torch.bfloat16, [1, 1])


def test_normwise_segments_share_one_scale():
    tx = fx.normwise(lambda norms, size: size / norms, segments=lambda path, leaf: path[0], size=10.0)
    updates = first_update(tx, {"a1": torch.tensor(3.0), "a2": torch.tensor(4.0), "b": torch.tensor(7.0)})
    assert [update.item() for update in updates.values()] == pytest.approx([6, 8, 10])


@pytest.mark.interpreter
def test_stages_of_every_kind_compose_in_any_order(target):
    centre, unit = fx.matrixwise(lambda x: x - x.mean(-1, keepdim=True)), fx.normwise(lambda norms: 1 / norms)
    double = fx.from_functions(lambda _: {}, lambda u, s, _: (optree.tree_map(lambda x: 2 * x, u), s))
    stages = [
        (centre, lambda x: x - x.mean(1)[:, None]),
        (unit, lambda x: x / x.norm()),
        (double, lambda x: 2 * x),
        (fx.elementwise(lambda u, s, leaf: (u + 1, s)), lambda x: x + 1),
        (fx.newton_schulz(schedule=fx.JORDAN), lambda x: oracle.polar(x, fx.JORDAN)),
    ]
    for _ in range(6):
        chosen = [stages[i] for i in torch.randint(len(stages), (4,))]
        grads = oracle.with_spectrum(3, 16).to(target.device, torch.float32)
        tx, expected, params = fx.chain(*(stage for stage, _ in chosen)), grads.double(), torch.zeros_like(grads)
        for _, formula in chosen:
            expected = formula(expected)
        tx.step_(grads, tx.init(params), params)
        assert max(oracle.error(first_update(tx, grads), expected), oracle.error(params, expected)) < target.tolerance


def averaging():
    def init(params):
        return (0, optree.tree_map(torch.zeros_like, params))

    def update(updates, state, params):
        count, total = state[0] + 1, optree.tree_map(torch.add, state[1], updates)
        return optree.tree_map(lambda x: x / count, total), (count, total)

    return fx.from_functions(init, update)


def test_from_functions_keeps_tuple_state_inside_a_partition_and_through_a_skipped_step():
    tx = fx.chain(fx.skip_nonfinite(), fx.partition({"a": averaging(), "b": fx.chain()}, {"a": "a", "b": "b"}))
    params = {"a": [torch.zeros(())], "b": torch.zeros(())}
    state = tx.init(params)
    for grad in (2.0, torch.inf, 4.0):
        tx.step_({"a": [torch.tensor(grad)], "b": torch.tensor(grad)}, state, params)
    assert (params["a"][0], params["b"]) == (2 + 3, 2 + 4)


def test_from_functions_keeps_float32_state_for_sixteen_bit_parameters():
    tx, params = averaging(), {"w": torch.ones((), dtype=torch.bfloat16)}
    state = tx.init(params)
    for _ in range(300):  # a bfloat16 sum of ones stops at 256
        updates, state = tx.update(clone(params), state, params)
    assert updates["w"] == 1


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float8_e4m3fn], ids=str)
def test_an_opaque_stage_may_return_any_dtype(target, dtype):
    rounding = fx.from_functions(lambda params: {}, lambda x, state, params: (x.to(dtype), state))
    tx, x = fx.chain(rounding, fx.segment_clip(1.0)), torch.tensor([3.0, -4.0], device=target.device)
    torch.testing.assert_close(tx.update(x, tx.init(x))[0], x / 5)
