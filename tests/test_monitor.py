"""`monitor` and `skip_spikes`."""

import math

import pytest
import torch

import dmuon_fx as fx
import oracle
from trees import assert_identical, clone, random_like

QUICK = [(1.5, -0.5, 0.0)]  # a schedule of one step, since the interpreter is slow
SHAPES = {"wide": (8, 24), "tall": (20, 6), "bias": (7,)}


def model(device):
    return {path: torch.randn(shape).to(device) for path, shape in SHAPES.items()}


def rms(tensors):
    return oracle.norm(tensors) / math.sqrt(sum(x.numel() for x in tensors))


@pytest.mark.interpreter
@pytest.mark.parametrize("segments", [None, fx.muon_labels], ids=["leaves", "labels"])
def test_monitor_records_the_step_and_does_not_change_it(target, segments):
    plain = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, schedule=QUICK))
    tx, params = fx.monitor(plain, segments), model(target.device)
    state, grads, before = tx.init(params), random_like(params), clone(params)
    updates, _ = plain.update(grads, plain.init(params), params)
    tx.step_(grads, state, params)
    torch.testing.assert_close(params, fx.apply_updates(before, updates))

    stats = fx.monitor_stats(state)
    tx.step_(random_like(params), state, params)  # which must leave them alone
    paths = {"muon": ["wide", "tall"], "adamw": ["bias"]} if segments else {path: [path] for path in params}
    expected = {
        f"{field}_rms/{label}": rms([tree[path] for path in own])
        for field, tree in {"grad": grads, "update": updates, "param": before}.items()
        for label, own in paths.items()
    }
    assert {key: x.item() for key, x in stats.items()} == pytest.approx(expected, rel=1e-5)
    assert {x.device for x in stats.values()} == {params["bias"].device}
    assert "store" not in tx.explain(params)
    assert not target.gpu_kernels or "on torch operations" not in tx.explain(params)


@pytest.mark.interpreter
def test_a_log_by_leaf_shares_the_clips_read(target):
    params = {name: torch.ones(size, device=target.device) for name, size in [("a", 4), ("b", 9)]}
    tx = fx.monitor(fx.segment_clip(1.0, segments="all"))
    state = tx.init(params)
    for scale in (2.0, 3.0, 5.0):  # the third step replays a graph
        tx.update_({"a": scale * params["a"], "b": 0 * params["b"]}, state, params)
        stats = {name: x.item() for name, x in fx.monitor_stats(state).items()}
        assert [stats[x] for x in ("grad_rms/a", "grad_rms/b", "update_rms/a")] == pytest.approx([scale, 0, 0.5])


@pytest.mark.interpreter
def test_a_skipped_step_shows_which_gradient_was_at_fault(target):
    tx, params = fx.monitor(fx.muon(0.1, schedule=QUICK)), model(target.device)
    state, grads, before = tx.init(params), random_like(params), clone(params)
    grads["tall"][0, 0] = math.nan
    tx.step_(grads, state, params)
    assert_identical(params, before)
    stats = {key: x.item() for key, x in fx.monitor_stats(state).items()}
    assert math.isnan(stats["grad_rms/tall"])
    assert stats["grad_rms/wide"] == pytest.approx(rms([grads["wide"]]))
    assert stats["param_rms/tall"] == pytest.approx(rms([params["tall"]]))
    assert stats["update_rms/bias"] == pytest.approx(0.1)  # Adam's first step, which was not applied


@pytest.mark.parametrize(
    ("replacement", "error"),
    [(lambda params: params["bias"].new_zeros(2), "has shape"), (lambda params: params["bias"][0], "share memory")],
)
def test_a_log_that_is_replaced_in_mid_run_is_checked_before_anything_is_written(target, replacement, error):
    tx, params = fx.monitor(fx.adamw_update(0.1)), model(target.device)
    state, grads = tx.init(params), random_like(params)
    for _ in range(3):
        tx.step_(grads, state, params)
    logs, before = state["monitor_input"]["grad_rms"], clone(params)
    logs["wide"] = replacement(params)
    for _ in range(2):
        with pytest.raises(ValueError, match=error):
            tx.step_(grads, state, params)
    assert_identical(params, before)
    logs["wide"] = torch.zeros_like(logs["tall"])
    tx.step_(grads, state, params)
    assert logs["wide"].item() == pytest.approx(rms([grads["wide"]]))


def test_monitor_takes_frozen_empty_and_idle_leaves(target):
    labels = {"frozen": "frozen", "empty": "sgd", "idle": "sgd"}
    tx = fx.monitor(fx.partition({"frozen": fx.freeze(), "sgd": fx.scale_by_lr(0.5)}, labels), name="watch")
    params = {path: torch.ones(0 if path == "empty" else 3, device=target.device) for path in labels}
    state, grads = tx.init(params), clone(params)
    tx.step_(grads, state, params)
    tx.step_(grads | {"idle": None}, state, params)
    stats = {key: x.item() for key, x in fx.monitor_stats(state, "watch").items()}
    assert (stats["grad_rms/frozen"], stats["grad_rms/empty"], stats["update_rms/idle"]) == pytest.approx((1, 0, 0.5))
    assert "update_rms/frozen" not in stats
    with pytest.raises(ValueError, match="no monitor named 'monitor'"):
        fx.monitor_stats(state)


def skipped_steps(guard, sizes, device):
    """Each of `sizes` is a step's gradient size, for both leaves or as a pair."""
    tx, params = fx.chain(guard, fx.momentum(), fx.scale_by_lr(0.1)), {x: torch.zeros(4, device=device) for x in "ab"}
    state, skipped = tx.init(params), []
    for step, size in enumerate(sizes):
        pair, before = size if isinstance(size, tuple) else (size, size), clone((params, state["momentum"]))
        tx.step_({path: torch.full_like(params[path], x) for path, x in zip("ab", pair, strict=True)}, state, params)
        if state["skipped"] > len(skipped):
            skipped.append(step)
            assert_identical((params, state["momentum"]), before)
    return skipped


RUNS = {
    "a spike": ([1, 1, 3.9, 1, 100, 1, 100], [4, 6]),
    "a lasting rise": ([1, 1, *[1e6] * 5, 1e7], [2, 3]),
    "zeros first": ([0, 0, 1, 1, 100], [4]),
    "zeros later": ([1, 0, 0, 0, 1, 100], [5]),
    "non-finite first": ([math.nan, math.inf, 1, 1, 100], [0, 1, 4]),
    "non-finite later": ([1, *[math.nan] * 3, 1, 100, 1], [1, 2, 3, 5]),
    "huge first": ([1e38, 1, 1e38], [2]),
}


@pytest.mark.interpreter
@pytest.mark.parametrize("run", RUNS)
def test_spikes_are_skipped_and_the_run_goes_on(target, run):
    sizes, expected = RUNS[run]
    assert skipped_steps(fx.skip_spikes(patience=2), sizes, target.device) == expected


def test_the_guard_comes_back_after_a_lasting_rise(target):
    sizes = [1, *[100] * 18, 1000, 100]
    assert skipped_steps(fx.skip_spikes(patience=2), sizes, target.device) == [1, 2, 19]


def test_a_segment_is_measured_against_its_own_mean(target):
    sizes = [(100, 1), (100, 1), (100, 10), (100, 1)]
    assert skipped_steps(fx.skip_spikes(), sizes, target.device) == []
    assert skipped_steps(fx.skip_spikes(segments={"a": "a", "b": "b"}), sizes, target.device) == [2]


def test_segments_that_spike_in_turn_do_not_stall_the_run():
    sizes = [(1, 1), *[(1, 1000), (1000, 1)] * 100]
    assert len(skipped_steps(fx.skip_spikes(segments={"a": "a", "b": "b"}), sizes, "cpu")) <= 2 * (5 + 200 / 16)


def test_the_mean_is_the_geometric_one_of_the_steps_taken():
    tx, params = fx.skip_spikes(decay=0.5), {"w": torch.zeros(1, dtype=torch.float64)}
    state = tx.init(params)
    for size in (2.0, 3.0, 1000.0, 5.0):
        _, state = tx.update({"w": torch.full_like(params["w"], size)}, state)
    expected = (2**0.25 * 3**0.5 * 5) ** (1 / 1.75)
    assert state["skip_spikes"]["log_average"]["all"].exp().item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.gpu
def test_the_logs_of_a_huge_leaf_count_every_element(target):
    params = {"huge": torch.linspace(0, 1, 70_000_001, device="cuda"), "small": torch.ones(5, device="cuda")}
    tx, grads = fx.monitor(fx.scale_by_lr(0.5)), {name: 1 - x for name, x in params.items()}
    tx.step_(grads, state := tx.init(params), params)
    stats = [fx.monitor_stats(state)[f"{field}_rms/huge"].item() for field in ("grad", "update", "param")]
    assert stats == pytest.approx([3**-0.5, 3**-0.5 / 2, 3**-0.5], rel=1e-6)
