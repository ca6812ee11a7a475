"""`fx.Optimizer` as a torch.optim.Optimizer. The reference is `tx.step_`, which other files hold to the oracle."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import dmuon_fx as fx
from small_net import ByHand, Net, assert_same, loss_of, recipe, saved_and_loaded, train, twins


def names_apart(model):
    """As torchtitan passes them."""
    names, params = zip(*model.named_parameters(), strict=True)
    return [{"params": list(params), "param_names": list(names), "capturable": True}]


@pytest.mark.parametrize("form", [Net.named_parameters, lambda m: dict(m.named_parameters()), lambda m: m, names_apart])
def test_it_takes_the_steps_of_step_(target, form):
    model, tx = Net().to(target.device), recipe()
    opt, hand = fx.Optimizer(form(model), tx), ByHand(model, tx)
    train(model, opt, range(3))
    for seed in range(3):
        hand.step(tx, seed)
    assert_same(model, hand.model)
    torch.testing.assert_close(opt.chain_state, hand.state, rtol=0, atol=0)
    assert fx.clip_stats(opt.chain_state).keys() == {"muon", "adamw"}


def test_each_branch_is_a_group_with_torchs_spelling():
    muon, adamw = fx.Optimizer(Net(), recipe(adamw_lr=3e-4)).param_groups
    assert muon.pop("param_names") == ["up.weight", "down.weight"]
    assert adamw.pop("param_names") == ["embed.weight", "up.bias", "down.bias", "head.weight"]
    del muon["params"], adamw["params"]
    assert (muon.pop("chain"), adamw.pop("chain")) == ("muon", "adamw")
    assert muon.pop("capturable") is adamw.pop("capturable") is False
    assert muon == {"name": "muon", "lr": 1e-2, "momentum": 0.95, "weight_decay": 0.1}
    assert adamw == {"name": "adamw", "lr": 3e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}


def test_every_value_of_a_group_is_read_on_every_step(target):
    model, rng = Net().to(target.device), random.Random(0)
    opt, hand = fx.Optimizer(model, recipe()), ByHand(model, recipe())
    muon, adamw = opt.param_groups
    adamw["betas"] = list(adamw["betas"])
    for seed in range(12):
        group, key = rng.choice([(muon, "lr"), (muon, "momentum"), (adamw, "lr"), (adamw, "eps"), (adamw["betas"], 1)])
        group[key] *= rng.uniform(0.5, 1)
        muon["weight_decay"] = adamw["weight_decay"] = 0.1 * (seed // 4)
        train(model, opt, [seed])
        values = {key: adamw[key] for key in ("betas", "eps", "weight_decay")}
        hand.step(recipe(muon["lr"], momentum=muon["momentum"], adamw_lr=adamw["lr"], **values), seed)
    assert_same(model, hand.model)


@pytest.mark.interpreter
def test_groups_that_share_a_stage_each_have_their_own_value(target):
    directions = fx.partition({"muon": fx.momentum(), "adamw": fx.scale_by_adam()}, fx.muon_labels)
    model = Net().to(target.device)
    opt = fx.Optimizer(model, fx.chain(directions, fx.scale_by_lr(0.1)))
    opt.param_groups[1]["lr"] = 0.01
    apart = {"muon": fx.scale_by_lr(0.1), "adamw": fx.scale_by_lr(0.01)}
    tx = fx.chain(directions, fx.partition(apart, fx.muon_labels))
    hand = ByHand(model, tx)
    train(model, opt, [0])
    hand.step(tx, 0)
    assert_same(model, hand.model)


def test_given_and_added_groups_are_split_by_branch_and_override_the_chain():
    model = Net()
    named = list(model.named_parameters())
    opt = fx.Optimizer([{"params": named[:3], "lr": 1e-3}], recipe())
    opt.add_param_group({"params": named[3:]})
    assert [(group["name"], group["lr"]) for group in opt.param_groups] == [
        ("muon", 1e-3),
        ("adamw", 1e-3),
        ("muon-2", 1e-2),
        ("adamw-2", 1e-2),
    ]
    halves = {"low": fx.muon(1e-3, weight_decay=0.1), "high": fx.muon(1e-2, weight_decay=0.1)}
    labels = {"embed": "low", "up": "low", "down": "high", "head": "high"}
    tx = fx.chain(fx.segment_clip(1.0), fx.partition(halves, labels))
    hand = ByHand(model, tx)
    train(model, opt, [0])
    hand.step(tx, 0)
    assert_same(model, hand.model)


@pytest.mark.parametrize(
    "attach",
    [
        lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, total_steps=8),
        lambda opt: lr_scheduler.CyclicLR(opt, 0.001, 0.05, step_size_up=2),
        lambda opt: lr_scheduler.CosineAnnealingLR(opt, 5),
        lambda opt: lr_scheduler.LinearLR(opt, 0.3, 0.0, total_iters=5),
        lambda opt: lr_scheduler.LambdaLR(opt, lambda step: step / 5),
    ],
    ids=["one_cycle", "cyclic", "cosine", "linear", "lambda"],
)
def test_a_scheduler_drives_both_branches_as_it_drives_torchs_optimizers(attach):
    model = Net()
    opt, hand = fx.Optimizer(model, recipe()), ByHand(model, recipe())
    sgd = torch.optim.SGD([torch.zeros(1)], 1e-2, momentum=0.95)
    adam = torch.optim.AdamW([torch.zeros(1)], 1e-2)
    schedulers = [attach(each) for each in (opt, sgd, adam)]
    for seed in range(7):
        train(model, opt, [seed])
        (first,), (second,) = sgd.param_groups, adam.param_groups
        hand.step(recipe(max(first["lr"], 0), momentum=first["momentum"], betas=second["betas"]), seed)
        sgd.step(), adam.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_same(model, hand.model)


def test_a_groups_lr_factor_multiplies_a_schedule_in_the_chain():
    model = Net()
    opt = fx.Optimizer(model, recipe(fx.warmup_linear(0.5, 2, 6)))
    assert [group["lr"] for group in saved_and_loaded(opt.state_dict())["param_groups"]] == [1.0, 1.0]
    for group in opt.param_groups:
        group["lr_factor"] = 0.25
    tx = recipe(fx.warmup_linear(0.125, 2, 6))
    hand = ByHand(model, tx)
    for seed in range(4):
        train(model, opt, [seed])
        hand.step(tx, seed)
    assert_same(model, hand.model)


def test_a_tensor_lr_stays_live_through_load_state_dict(target):
    lr = torch.tensor(0.01, device=target.device)
    (model, opt), (start, _) = twins(recipe(lr), target.device)
    opt.load_state_dict(saved_and_loaded(opt.state_dict()))
    lr.zero_()
    train(model, opt, [0])
    assert_same(model, start)


def test_a_closure_runs_once_with_gradients_on_and_its_loss_comes_back():
    (model, opt), (plain, plain_opt) = twins()
    losses = []

    def closure():
        losses.append(loss_of(model, 0))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert [opt.step(closure)] == losses
    train(plain, plain_opt, [0])
    assert_same(model, plain)


def test_grad_scaler_unscales_accumulated_gradients_and_skips_an_overflow(target):
    model, tx = Net().to(target.device), recipe()
    opt, hand = fx.Optimizer(model, tx), ByHand(model, tx)
    scaler = torch.amp.GradScaler(target.device, init_scale=2.0**10)
    for step in range(3):
        opt.zero_grad()
        for seed in (step, step + 10):
            scaler.scale(loss_of(model, seed)).backward()
        if step == 1:
            model.up.bias.grad[0] = torch.inf
        else:
            hand.step(tx, step, step + 10)
        scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() == 2.0**9
    assert_same(model, hand.model)


def test_a_frozen_parameter_has_no_state_until_it_thaws_and_keeps_it_when_frozen_again():
    model, tx = Net(), recipe()
    hand = ByHand(model, tx)
    model.down.requires_grad_(False)
    opt = fx.Optimizer(model, tx)
    for seed, thawed in enumerate([False, False, True, False, True]):
        for each in (model, hand.model):
            each.down.requires_grad_(thawed)
        train(model, opt, [seed])
        hand.step(tx, seed)
        assert (model.down.weight in opt.state) == (seed >= 2)
    assert_same(model, hand.model)


def test_a_tree_of_labels_may_cover_frozen_parameters_and_several_groups():
    model = Net()
    model.down.requires_grad_(False)
    named = list(model.named_parameters())
    labels = {"embed": "muon", "up": "adamw", "down": "adamw", "head": "muon"}
    opt = fx.Optimizer([{"params": named[:3]}, {"params": named[3:]}], recipe(labels=labels))
    train(model, opt, [0])
    assert list(opt.chain_state["momentum"]["m"]) == ["embed.weight", "head.weight"]


def test_frozen_parameters_may_be_of_kinds_that_cannot_be_optimized():
    model = Net()
    model.quantized = nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    model.cube = nn.Parameter(torch.ones(2, 3, 4), requires_grad=False)
    opt = fx.Optimizer(model, recipe())
    train(model, opt, [0])
    assert len(opt.state) == 6


def test_a_freeze_branch_is_a_group_that_schedulers_accept_and_cannot_move():
    model = Net()
    tx = fx.partition({"on": fx.muon(0.01), "off": fx.freeze()}, lambda path, leaf: "off" if "up" in path else "on")
    opt, before = fx.Optimizer(model, tx), copy.deepcopy(model)
    lr_scheduler.OneCycleLR(opt, 0.1, total_steps=4)
    train(model, opt, [0])
    assert [group["name"] for group in opt.param_groups] == ["on/muon", "on/adamw", "off"]
    assert_same(model.up, before.up)
    assert not torch.equal(model.down.weight, before.down.weight)


def test_step_hooks_and_the_profiler_see_each_step():
    (model, opt), _ = twins()
    seen = []
    own = [opt.register_step_pre_hook, opt.register_step_post_hook]
    for i, register in enumerate([*own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook]):
        with register(lambda opt, args, kwargs: seen.append(int(opt.chain_state["count"]))):
            train(model, opt, [i])
    assert seen == [0, 2, 2, 4]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(model, opt, [4])
    assert "Optimizer.step#Optimizer.step" in {event.name for event in profile.events()}


def test_a_compiled_function_may_call_step():
    (model, opt), (plain, plain_opt) = twins()
    loss_of(model, 0).backward()
    torch.compile(lambda: opt.step(), backend="eager")()
    train(plain, plain_opt, [0])
    assert_same(model, plain)


@pytest.mark.gpu
def test_a_step_with_a_scheduler_never_waits_for_the_device(target):
    if target.backend == "torch":
        pytest.skip("the promise is the kernels'")
    (model, opt), _ = twins(device=target.device)
    scheduler = lr_scheduler.OneCycleLR(opt, 0.01, total_steps=20)
    train(model, opt, range(4))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            opt.step()
            scheduler.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert opt.chain_state["count"] == 7


@pytest.mark.gpu
def test_a_captured_step_follows_a_tensor_lr_and_a_loaded_state(target):
    if target.backend == "torch":
        pytest.skip("the promise is the kernels'")
    lr = torch.tensor(0.01, device=target.device)
    (model, opt), (plain, plain_opt) = twins(recipe(lr), target.device)
    for each in ((model, opt), (plain, plain_opt)):
        train(*each, [0, 1, 2])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        opt.step()
    opt.load_state_dict(saved_and_loaded(plain_opt.state_dict()))
    for rate in (0.02, 0.005):
        lr.fill_(rate)
        graph.replay()
        plain_opt.step()
    assert opt.chain_state["count"] == 5
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("params", "tx", "message"),
    [
        (Net.parameters, recipe(), "named_parameters"),
        (lambda model: [*model.up.named_parameters(), *model.down.named_parameters()], recipe(), "named 'weight'"),
        (lambda model: {"a": model.up.weight, "b": model.up.weight}, recipe(), "'a' and 'b'"),
        (Net.named_parameters, fx.muon_update(0.1), "bias.*not a matrix"),
        (Net.named_parameters, fx.partition({"muon": fx.muon(0.1)}, fx.muon_labels), "label 'adamw'"),
        (Net.named_parameters, fx.muon, "not a transform"),
    ],
)
def test_bad_input_is_refused_at_construction(params, tx, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fx.Optimizer(params(Net()), tx)


@pytest.mark.parametrize(("key", "value"), [("lr", -1e-3), ("lr", float("nan")), ("betas", (0.9, 1.0))])
def test_a_bad_value_in_a_group_is_refused_before_anything_is_written(key, value):
    (model, opt), (start, _) = twins()
    opt.param_groups[1][key] = value
    for _ in range(2):
        with pytest.raises(ValueError, match="of param group 1"):
            train(model, opt, [0])
    assert_same(model, start)
