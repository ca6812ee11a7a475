"""Bad input gets an error with the leaf, the cause and the fix, and nothing is written."""

import numpy as np
import pytest
import torch

import dmuon_fx as fx
from trees import assert_identical, clone, random_like

TX = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, weight_decay=0.1))
W = torch.ones(3, 4)
OUTSIDE = torch.zeros(())


def model():
    return {"a": torch.randn(4), "layer": {"weight": torch.randn(3, 4)}}


def assert_refused_unwritten(tx, grads, state, params, message):
    before = clone((state, params))
    for call in (tx.update, tx.step_):
        with pytest.raises((TypeError, ValueError), match=message):
            call(grads, state, params)
    assert_identical((state, params), before)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({}, "params has a leaf 'layer.weight' and grads does not.*None"),
        ({"weight": W, "extra": W}, "grads has a leaf 'layer.extra' and params does not"),
        ({"weight": W.T}, r"'layer.weight' is \(4, 3\).*parameter is \(3, 4\)"),
        ({"weight": W[:1]}, r"'layer.weight' is \(1, 4\).*parameter is \(3, 4\)"),
        ({"weight": W.to("meta")}, "'layer.weight'.*on meta.*on cpu"),
        ({"weight": W.long()}, "'layer.weight' has dtype torch.int64.*cast"),
        ({"weight": W.cfloat()}, "'layer.weight' is complex.*view_as_real"),
        ({"weight": W.to_sparse()}, "'layer.weight' is sparse.*to_dense"),
        ({"weight": W.numpy()}, "'layer.weight' is a ndarray, not a tensor"),
    ],
)
def test_bad_gradients_are_refused_even_after_good_ones(layer, message):
    params = model()
    state = TX.init(params)
    TX.step_(random_like(params), state, params)
    assert_refused_unwritten(TX, {**random_like(params), "layer": layer}, state, params, message)


@pytest.mark.parametrize(
    ("make_state", "message"),
    [
        (lambda p: fx.adamw_update(0.1).init(p), "is missing.*another chain.*init"),
        (lambda p: fx.chain(TX, fx.momentum(name="extra")).init(p), "'extra'.*another chain"),
        (lambda p: TX.init({**p, "layer": {"weight": W.T}}), r"'layer.weight'.*shape \(4, 3\)"),
        (lambda p: {**TX.init(p), "format": {"v9": torch.tensor(0)}}, "v9.*Upgrade"),
        (lambda p: {**TX.init(p), "count": torch.tensor(0.0)}, "'count'.*dtype"),
        (lambda p: {**TX.init(p), "momentum": {"m": {"layer.weight": W.half()}}}, "float16.*become zero"),
        (clone, r"not a dmuon_fx state; the order is \(grads, state, params\)"),
    ],
)
def test_a_foreign_state_is_refused(make_state, message):
    params = model()
    assert_refused_unwritten(TX, random_like(params), make_state(params), params, message)


def test_missing_params_are_asked_for_only_when_a_stage_reads_them():
    grads = {"w": W}
    with pytest.raises(ValueError, match=r"'add_decayed_weights' needs the parameter of leaf 'w'.*params\)"):
        TX.update(grads, TX.init(grads))
    with pytest.raises(ValueError, match="needs them"):
        TX.step_(grads, TX.init(grads), None)
    tx = fx.muon(0.1)
    assert_identical(tx.update(grads, tx.init(grads)), tx.update(grads, tx.init(grads), clone(grads)))


@pytest.mark.parametrize(
    ("tx", "params", "message"),
    [
        (TX, {"ids": W.long()}, "'ids' has dtype torch.int64"),
        (TX, {"z": W.cfloat()}, "'z' is complex"),
        (TX, {"s": W.to_sparse()}, "'s' is sparse"),
        (TX, torch.nn.Linear(2, 2), r"Linear, not a tensor.*named_parameters"),
        (TX, {"embed": W, "head": W}, "'embed' and 'head' are the same tensor"),
        (TX, {"embed": W, "head": W.detach()}, "'embed' and 'head' are the same tensor"),
        (TX, {"a.b": W, "a": {"b": W + 1}}, "2 leaves have the path 'a.b'"),
        (fx.muon_update(0.1), {"bias": W[0]}, r"'bias'.*not a matrix.*fx\.muon\(\)"),
        (fx.muon_update(0.1), {"w": torch.ones(2, 3, 4)}, r"'w'.*fx\.Batch\(\).*fx\.Flatten\(\)"),
        (fx.muon(0.1, matrices={"*.qvk": fx.Batch()}), {"a.qkv": W}, r"'\*.qvk' matches none"),
        (fx.muon(0.1, matrices=fx.Rearrange("(h d) i -> h d i", h=2)), {"w": W}, "(?s)'w'.*cannot be read.*matrices="),
        (fx.partition({"muon": TX}, fx.muon_labels), {"bias": W[0]}, "'bias' has the label 'adamw'.*freeze"),
        (fx.partition({"x": TX}, {"a": "x"}), {"a": W, "b": W + 1}, "'b' got the label None"),
        (fx.partition({"x": TX}, {"a": "x", "a.typo": "x"}), {"a.w": W}, "'a.typo'"),
        (fx.segment_clip({"muon": 1.0}), {"bias": W[0]}, "'bias' is in the segment 'adamw'.*Add one"),
        (fx.chain(fx.momentum(), fx.momentum()), {"w": W}, "'w' under the name 'momentum'.*name="),
        (fx.momentum(name="count"), {"w": W}, "under the name 'count'"),
    ],
)
def test_init_refuses(tx, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tx.init(params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fx.muon(-1e-3), "lr is -0.001.*at least 0"),
        (lambda: fx.muon(torch.tensor(-1.0)), "lr is.*at least 0"),
        (lambda: fx.muon(float("nan")), "lr is nan"),
        (lambda: fx.muon("1e-3"), "lr is '1e-3'.*number"),
        (lambda: fx.muon(torch.ones(2)), "lr has shape.*vmap"),
        (lambda: fx.muon(0.1, momentum=1.0), "momentum is 1.0.*below 1"),
        (lambda: fx.muon(0.1, weight_decay=-1), "weight_decay is -1"),
        (lambda: fx.muon(0.1, betas=0.9), "betas is 0.9.*pair"),
        (lambda: fx.muon(0.1, scale="rms"), "scale is 'rms'.*match_rms_adamw"),
        (lambda: fx.muon(0.1, schedule=(3.4, -4.7, 2.0)), r"list of finite \(a, b, c\)"),
        (lambda: fx.muon(0.1, schedule=[]), "schedule is"),
        (lambda: fx.muon(0.1, matrices={"w": "batch"}), r"matrices\['w'\].*fx\.Batch"),
        (lambda: fx.segment_clip(-1.0), "max_norm is -1.0"),
        (lambda: fx.chain(fx.muon), "not a transform"),
        (lambda: fx.chain([TX]), "one by one"),
        (lambda: fx.partition([TX], "all"), "dict from string labels"),
        (lambda: fx.elementwise("sign"), "not callable"),
        (lambda: fx.elementwise(max, state={"m": 0.0}), r"state\['m'\] is 0.0.*dtype"),
        (lambda: fx.elementwise(max, state=["count"]), r"leaf\.count"),
        (lambda: fx.RowBlocks(2, 0), "positive row counts"),
        (lambda: fx.Rearrange("h d"), "einops pattern"),
        (lambda: fx.orthogonalize(W[0]), r"shape \(4,\).*Reshape"),
        (lambda: fx.orthogonalize(W.long()), "dtype torch.int64"),
        (lambda: fx.clip_stats(fx.muon(0.1).init(W)), r"Put fx\.segment_clip\(\) in the chain"),
        (lambda: fx.clip_stats(TX.init(W), "momentum"), "no segment_clip stage named 'momentum'"),
        (lambda: fx.use_backend("cuda"), "no backend 'cuda'.*triton"),
        (lambda: fx.workspace_limit(0), "positive number of bytes"),
    ],
)
def test_a_bad_argument_is_refused_at_once(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_schedule_that_returns_a_negative_number_is_refused():
    tx, params = fx.muon(lambda step: -1.0), model()
    assert_refused_unwritten(tx, random_like(params), tx.init(params), params, "lr is -1.0.*at least 0")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda u, s, leaf: (u / u.norm(), s), "reduction.*normwise"),
        (lambda u, s, leaf: (u - u.mean(-1, keepdim=True), s), "mean, a reduction.*matrixwise"),
        (lambda u, s, leaf: (u.flip(0), s), "flip.*beyond one element"),
        (lambda u, s, leaf: (u / u.numel(), s), r"leaf\.shape"),
        (lambda u, s, leaf: (u if leaf.count > 0 else -u, s), r"in Python.*torch\.where"),
        (lambda u, s, leaf: (u.mul_(2), s), "in place"),
        (lambda u, s, leaf: (u.detach().mul_(2), s), "in place"),
        (lambda u, s, leaf: (u.data.mul_(2), s), "in place"),
        (lambda u, s, leaf: (torch.add(u, 1, out=leaf.param), s), "its argument in place"),
        (lambda u, s, leaf: (setattr(u, "data", u * 2) or u, s), "its argument in place"),
        (lambda u, s, leaf: (u * OUTSIDE.add_(1), s), "a tensor from outside in place"),
        (lambda u, s, leaf: (u * np.sqrt(1 - 0.9 ** (leaf.count + 1)), s), "in Python.*numpy"),
        (lambda u, s, leaf: (u * leaf.count.tolist(), s), "in Python"),
        (lambda u, s, leaf: (u if torch.equal(leaf.count, OUTSIDE) else -u, s), "in Python"),
        (lambda u, s, leaf: (u if leaf.param.ndim > 2 else -u, s), r"ndim.*leaf\.shape"),
        (lambda u, s, leaf: (u if len(u) > 100 else -u, s), r"leaf\.shape"),
        (lambda u, s, leaf: (u * np.random.rand(), s), "second trial.*keyword"),
        (lambda u, s, leaf: u, r"must return \(update, state\)"),
        (lambda u, s, leaf: (u, None), r"must return \(update, state\)"),
        (lambda u, s, leaf: (u, {"m": u}), r"keys \[\]"),
        (lambda u, s, leaf: (leaf.count, s), "update's shape"),
        (lambda u: u, r"rule\(update, state, leaf"),
    ],
)
def test_a_rule_that_is_not_elementwise_is_refused_at_init(rule, message):
    with pytest.raises(ValueError, match=f"'mine', on leaf 'w',.*{message}"):
        fx.elementwise(rule, name="mine").init({"w": W})


@pytest.mark.parametrize(
    "stage", [fx.matrixwise(lambda x: x.sum(-1), name="mine"), fx.normwise(lambda norms: 1.0, name="mine")]
)
def test_a_function_with_a_wrong_result_is_refused_at_init(stage):
    with pytest.raises(ValueError, match=r"'mine'.*must return a tensor"):
        fx.chain(fx.momentum(), stage).init({"w": W})


@pytest.mark.parametrize("grow", [lambda n: n + 0.5, lambda n: n.expand(2)])
def test_from_functions_refuses_state_that_changes_its_kind(grow):
    tx, params = fx.from_functions(lambda _: {"n": 0}, lambda u, s, _: (u, {"n": grow(s["n"])}), name="mine"), model()
    assert_refused_unwritten(tx, random_like(params), tx.init(params), params, "'mine'.*init")


def test_a_failure_after_the_first_write_says_that_the_step_is_partly_applied():
    def fail(updates, state, params):
        raise MemoryError

    tx, params = fx.chain(fx.momentum(), fx.from_functions(lambda _: {}, fail)), model()
    with pytest.raises(RuntimeError, match=r"partly applied.*checkpoint"):
        tx.step_(random_like(params), tx.init(params), params)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_after_the_first_write_keeps_its_type_and_says_so_too(interrupt):
    def stop(updates, state, params):
        raise interrupt

    tx, params = fx.chain(fx.momentum(), fx.from_functions(lambda _: {}, stop)), model()
    with pytest.warns(RuntimeWarning, match="partly applied"), pytest.raises(interrupt, match="partly applied"):
        tx.step_(random_like(params), tx.init(params), params)


@pytest.mark.parametrize("apply", [fx.apply_updates, fx.apply_updates_])
def test_applying_refuses_an_update_that_would_broadcast(apply):
    params = model()
    before = clone(params)
    with pytest.raises(ValueError, match=r"'layer.weight' is \(4,\)"):
        apply(params, {"a": torch.ones(4), "layer": {"weight": torch.ones(4)}})
    assert_identical(params, before)
