"""Caches keep nothing of the user's alive, and never outlast a new `init`."""

import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch

import dmuon_fx as fx
import oracle
from trees import assert_identical, clone, first_update, random_like


def tree(device="cpu"):
    return {"a": torch.randn(3, 4).to(device), "b": torch.randn(4).to(device)}


class Model(torch.nn.Module):
    """It owns its optimizer's functions and state, as a Lightning module may."""

    def __init__(self, device):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 4, device=device))

    def label(self, path, leaf):
        return "muon"

    def rule(self, update, state, leaf):
        return update * 2, state

    def schedule(self, step):
        return 0.1

    def whole(self, x):
        return x * 2

    def pair(self):
        return lambda params: {"n": len(self.weight)}, lambda updates, state, params: (updates, self and state)


CHAINS = {
    "labels": lambda model: fx.muon(0.1, labels=model.label),
    "segments": lambda model: fx.segment_clip(1.0, segments=lambda path, leaf: model.label(path, leaf)),
    "rule": lambda model: fx.elementwise(model.rule),
    "schedule": lambda model: fx.scale_by_lr(model.schedule),
    "normwise": lambda model: fx.normwise(model.whole),
    "matrixwise": lambda model: fx.matrixwise(model.whole),
    "labels_from": lambda model: fx.muon(0.1, labels=fx.labels_from(model)),
    "matrices": lambda model: fx.muon(0.1, matrices=lambda path, leaf: model and fx.Flatten()),
    "from_functions": lambda model: fx.from_functions(*model.pair()),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_a_dropped_model_is_freed(chain, target):
    model = Model(target.device)
    params, model.tx = dict(model.named_parameters()), CHAINS[chain](model)
    model.state = model.tx.init(params)
    model.tx.step_(random_like(params), model.state, params)
    model.tx.update(random_like(params), model.state, params)
    refs = [weakref.ref(x) for x in (model, model.weight, model.state["count"])]
    del model, params
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3


def test_a_tensor_hyperparameter_and_its_graph_are_freed():
    lr = torch.tensor(0.1, requires_grad=True)
    first_update(fx.muon(lr, momentum=0.123), {"only_here": torch.ones(3, 4)})
    ref = weakref.ref(lr)
    del lr
    gc.collect()
    assert ref() is None


@pytest.mark.parametrize("branch", [fx.scale_by_lr(1.0), fx.chain(fx.momentum(0.0), fx.scale_by_lr(1.0))])
@pytest.mark.parametrize("with_params", [True, False])
def test_a_new_init_asks_the_label_function_again(branch, with_params, target):
    frozen, grads = {"a"}, tree(target.device)

    def labels(path, leaf):
        return "frozen" if path in frozen else "trained"

    def moving():
        tx = fx.partition({"frozen": fx.freeze(), "trained": branch}, labels)
        updates, _ = tx.update(grads, tx.init(grads), clone(grads) if with_params else None)
        return {path for path, update in updates.items() if torch.equal(update, -grads[path])}

    assert moving() == {"b"}
    frozen.clear()
    assert moving() == {"a", "b"}
    frozen.add("b")
    assert moving() == {"a"}


def test_a_new_optimizer_asks_the_label_function_again():
    frozen, layer = {"weight"}, torch.nn.Linear(4, 3)
    layer(torch.randn(4)).sum().backward()

    def labels(path, leaf):
        return "frozen" if path in frozen else "trained"

    for trains in (False, True):
        before = layer.weight.detach().clone()
        fx.Optimizer(layer, fx.partition({"frozen": fx.freeze(), "trained": fx.muon(0.1)}, labels)).step()
        assert torch.equal(layer.weight, before) != trains
        frozen.clear()


def test_an_older_state_goes_on_with_the_routing_that_it_was_made_for():
    frozen, grads = {"a"}, tree()
    branches = {"frozen": fx.freeze(), "trained": fx.momentum(0.0)}
    tx = fx.partition(branches, lambda path, leaf: "frozen" if path in frozen else "trained")
    old = tx.init(grads)
    frozen.clear()
    new = tx.init(grads)
    assert not tx.update(grads, old, grads)[0]["a"].any()
    assert_identical(tx.update(grads, new, grads)[0], grads)


@pytest.mark.interpreter
def test_a_new_init_traces_a_rule_again(target):
    factor, grads = 2.0, tree(target.device)
    tx = fx.elementwise(lambda update, state, leaf: (update * factor, state))
    for factor in (2.0, 3.0):
        assert_identical(first_update(tx, grads), {path: grad * factor for path, grad in grads.items()})


FACTOR = 1.0


class Scaler:
    factor = 1.0

    def __call__(self, update, state, leaf):
        return update * self.factor, state


@pytest.mark.parametrize("source", ["closure", "global", "method", "object", "key"])
def test_a_rule_follows_a_python_value_that_changes_between_steps(source, target, monkeypatch):
    factor, scaler, config = 1.0, Scaler(), {"factor": 1.0}
    rule = {
        "closure": lambda update, state, leaf: (update * factor, state),
        "global": lambda update, state, leaf: (update * FACTOR, state),
        "method": scaler.__call__,
        "object": scaler,
        "key": lambda update, state, leaf: (update * config["factor"], state),
    }[source]
    tx, params = fx.elementwise(rule), torch.zeros(3, device=target.device)
    state = tx.init(params)
    for factor in (1.0, 10.0, 10.0, 100.0):
        scaler.factor = config["factor"] = factor
        monkeypatch.setitem(globals(), "FACTOR", factor)
        tx.step_(torch.ones_like(params), state, params)
    assert params.tolist() == [121] * 3


def test_a_new_init_sees_a_new_form_of_state():
    size, grads = 2, tree()
    tx = fx.from_functions(lambda _: {"x": torch.zeros(size)}, lambda u, state, _: (u, {"x": state["x"] + 1}))
    for size in (2, 3):
        assert tx.update(grads, tx.init(grads), grads)[1]["from_functions"]["state"]["x"].tolist() == [1] * size


def test_a_chain_rebuilt_with_new_numbers_asks_its_functions_only_in_init(target):
    asked, params = [], tree(target.device)

    def labels(path, leaf):
        asked.append(path)
        return "muon" if leaf.ndim == 2 else "adamw"

    for lr in (0.1, 0.2, 0.3):
        state = fx.muon(lr, labels=labels).init(params)
        assert set(asked) == set(params)
        asked.clear()
        updates, _ = fx.muon(2 * lr, labels=labels).update(params, state, params)
        assert not asked
        assert oracle.error(updates["b"], -2 * lr * params["b"].sign()) < 1e-4


@pytest.mark.parametrize(
    "make",
    [
        lambda: fx.elementwise(lambda u, s, leaf: (u + torch.randn_like(u) * torch.rand(()), s)),
        lambda: fx.elementwise(lambda u, s, leaf: (u * torch.empty_like(u).bernoulli_(0.5), s)),
        lambda: fx.normwise(lambda norms: torch.rand(norms.shape, dtype=norms.dtype)),
        lambda: fx.matrixwise(lambda x: x * torch.rand(())),
    ],
)
def test_planning_draws_no_random_numbers(make):
    tx, params = make(), {"w": torch.ones(3, 4)}
    before = torch.get_rng_state()
    tx.init(params)
    tx.init(params)
    assert torch.equal(torch.get_rng_state(), before)


def test_numbers_that_another_thread_draws_during_planning_do_not_come_again():
    drawn = []

    def labels(path, leaf):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(()).item()))
        thread.start()
        thread.join()
        return "adamw"

    fx.muon(0.1, labels=labels).init({"w": torch.ones(3)})
    assert drawn
    assert torch.rand(()).item() not in drawn


_AFTER_MAIN = """
import threading, torch, dmuon_fx as fx

def train():
    threading.main_thread().join()
    params, tx = {"w": torch.ones(3, 4), "b": torch.ones(3)}, fx.muon(0.1)
    state = tx.init(params)
    tx.step_({"w": torch.eye(3, 4), "b": torch.ones(3)}, state, params)
    print(state["count"].item(), round(params["b"][0].item(), 3))

threading.Thread(target=train).start()
"""


@pytest.mark.slow
def test_a_thread_trains_after_the_main_one_has_ended():
    result = subprocess.run([sys.executable, "-c", _AFTER_MAIN], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["1", "0.9"], result.stderr


def test_a_state_made_under_inference_mode_trains_outside_it(target):
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(0.1))
    params = {f"inference.{path}": x for path, x in tree(target.device).items()}
    grads, expected = random_like(params), clone(params)
    with torch.inference_mode():
        first = tx.init(params)
        _, second = tx.update(grads, first, params)
    for state in (first, second):
        tx.step_(grads, clone(state), expected)
        tx.step_(grads, state, params)
    assert_identical(params, expected)
    assert second["count"] == 2
