"""`fx.import_state`: switching optimizers in mid-run."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import dmuon_fx as fx
import oracle
from small_net import ByHand, Net, assert_same, recipe, saved_and_loaded, train

HIDDEN = ["down.weight", "up.weight"]


def assert_close(model, other, tolerance=1e-12):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


def trained_by_adamw(named=False):
    """Its parameters have taken different numbers of steps."""
    model = Net().double()
    opt = torch.optim.AdamW(model.named_parameters() if named else model.parameters(), 0.01)
    train(model, opt, range(2))
    model.up.requires_grad_(False)
    train(model, opt, range(2, 5))
    return model.requires_grad_(True), opt


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", ["optimizer", "state dict", "distributed checkpoint"])
def test_after_an_import_from_adamw_the_next_steps_are_torchs(form, tmp_path):
    model, source = trained_by_adamw(named=form == "state dict")
    unbroken = copy.deepcopy((model, source))
    if form == "state dict":
        source = saved_and_loaded(source.state_dict())
    elif form == "distributed checkpoint":
        dcp.save({"run": {"adamw": get_optimizer_state_dict(model, source)}}, checkpoint_id=tmp_path)
        source = fx.read_checkpoint(tmp_path, "run.adamw", model)
    opt = fx.Optimizer(model, fx.adamw_update(0.01))
    report = fx.import_state(opt, source)
    assert len(report.kept["scale_by_adam.v"]) == 6
    assert (report.fresh, report.dropped, opt.chain_state["count"]) == ({"skipped": []}, {}, 5)
    train(model, opt, [5, 6])
    train(*unbroken, [5, 6])
    assert_close(model, unbroken[0])


def test_a_functional_state_imports_from_adamw_too():
    model, source = trained_by_adamw()
    tx = fx.adamw_update(0.01)
    hand = ByHand(model, tx)
    fx.import_state(hand.state, source, params=model)
    hand.step(tx, 5)
    train(model, source, [5])
    assert_close(hand.model, model)


def test_switching_from_adamw_to_muon_keeps_the_moments_that_still_apply():
    model, source = trained_by_adamw()
    opt = fx.Optimizer(model, fx.muon(0.01))
    train(model, opt, [0])
    report = fx.import_state(opt, source)
    assert sorted(report.fresh["momentum.m"]) == sorted(report.dropped["scale_by_adam.v"]) == HIDDEN
    assert "momentum.m of " in str(report)
    assert not opt.state[model.up.weight]["momentum.m"].any()
    assert torch.equal(opt.state[model.head.weight]["scale_by_adam.v"], source.state[model.head.weight]["exp_avg_sq"])


def test_torchs_muon_and_adamw_together_become_one_optimizer():
    model = Net().double()
    hidden = [model.get_parameter(name) for name in HIDDEN]
    muon = torch.optim.Muon(hidden, 0.01, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([p for name, p in model.named_parameters() if name not in HIDDEN], 0.01, weight_decay=0)
    rule = oracle.muon(0.01, fx.JORDAN, beta=0.9)
    for seed in range(3):
        model.zero_grad()
        train(model, adamw, [seed])
        rule(model.up.weight.grad, model.up.weight.detach())
        muon.step()
    opt = fx.Optimizer(model, fx.muon(0.01, momentum=0.9, schedule=fx.JORDAN))
    assert fx.import_state(opt, muon, adamw).dropped == {}
    before = model.up.weight.detach().clone()
    train(model, opt, [3])
    assert oracle.error(model.up.weight.detach() - before, rule(model.up.weight.grad, before)) < 1e-9


def test_sgds_momentum_carries_over():
    model = Net().double()
    sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
    train(model, sgd, range(2))
    unbroken = copy.deepcopy((model, sgd))
    fx.import_state(opt := fx.Optimizer(model, fx.chain(fx.momentum(0.9), fx.scale_by_lr(0.1))), sgd)
    train(model, opt, [2])
    train(*unbroken, [2])
    assert_close(model, unbroken[0])


def rerouted(path, leaf):
    return "adamw" if path == "down.weight" else fx.muon_labels(path, leaf)


@pytest.mark.parametrize("source_kind", ["optimizer", "state dict", "functional"])
@pytest.mark.parametrize("target_kind", ["optimizer", "functional"])
def test_another_chain_keeps_what_both_have(source_kind, target_kind):
    model, tx = Net(), recipe(normuon_beta=0.9, labels=rerouted)
    train(model, old := fx.Optimizer(model, recipe()), range(3))
    source = {"optimizer": old, "state dict": old.state_dict(), "functional": old.chain_state}[source_kind]
    target = fx.Optimizer(model, tx) if target_kind == "optimizer" else tx.init(dict(model.named_parameters()))
    report = fx.import_state(target, source, params=model)
    assert report.dropped == {"momentum.m": ["down.weight"]}
    assert report.fresh == {"normalize_rows.v": ["up.weight"]} | {
        f"scale_by_adam.{field}": ["down.weight"] for field in ("count", "m", "v")
    }
    state = target.chain_state if target_kind == "optimizer" else target
    kept, original = (each["momentum"]["m"]["up.weight"] for each in (state, old.chain_state))
    assert state["count"] == 3
    assert torch.equal(kept, original)
    assert kept.data_ptr() != original.data_ptr()


def test_a_resized_parameter_starts_afresh_with_its_count():
    model, source = trained_by_adamw(named=True)
    model.embed = nn.Embedding(13, 8).double()
    opt = fx.Optimizer(model, fx.adamw_update(0.01))
    assert fx.import_state(opt, source.state_dict()).fresh["scale_by_adam.count"] == ["embed.weight"]
    assert opt.state[model.embed.weight]["scale_by_adam.count"] == 0


def test_sources_that_cannot_be_matched_are_refused_and_change_nothing():
    model, source = trained_by_adamw()
    opt, other = fx.Optimizer(model, recipe()), nn.Linear(2, 2)
    train(model, opt, [0])
    unbroken = copy.deepcopy((model, opt))
    for sources, message in [
        ([source.state_dict()], "neither names nor"),
        ([fx.Optimizer(other, recipe())], "none of those parameters"),
        ([source, source], "two sources"),
        ([model], "Pass an optimizer"),
        ([], "needs a source"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fx.import_state(opt, *sources)
    train(model, opt, [1])
    train(*unbroken, [1])
    assert_same(model, unbroken[0])
