"""A param group's entry is applied as it reads, or refused."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import dmuon_fx as fx
from small_net import ByHand, Net, assert_same, recipe, saved_and_loaded, train, twins

WARMUP = fx.warmup_cosine(3e-4, 2, 9)


def one_group(model, tx, **entries):
    return fx.Optimizer([{"params": model.named_parameters(), **entries}], tx)


def assert_steps_as(model, opt, tx, seeds=range(3)):
    hand = ByHand(model, tx)
    train(model, opt, seeds)
    for seed in seeds:
        hand.step(tx, seed)
    torch.testing.assert_close(model.state_dict(), hand.model.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.parametrize(("saved", "loaded"), [(WARMUP, 3e-4), (3e-4, WARMUP)], ids=["to a number", "to a schedule"])
def test_a_state_dict_with_the_other_kind_of_lr_is_refused(saved, loaded):
    model = Net()
    opt, other = fx.Optimizer(model, recipe(saved)), fx.Optimizer(model, recipe(loaded))
    train(model, opt, [0])
    before = [group["lr"] for group in other.param_groups]
    with pytest.raises(ValueError, match="would be misread"):
        other.load_state_dict(opt.state_dict())
    assert [group["lr"] for group in other.param_groups] == before
    assert other.chain_state["count"] == 0


def test_a_rate_under_a_scheduled_chain_is_refused_however_it_comes():
    with pytest.raises(ValueError, match="lr_factor"):
        one_group(Net(), recipe(WARMUP), lr=1e-3)
    for write in (lambda opt: opt.param_groups[0].update(lr=1e-3), lambda opt: lr_scheduler.OneCycleLR(opt, 1e-3, 9)):
        (model, opt), (start, _) = twins(recipe(WARMUP))
        write(opt)
        with pytest.raises(ValueError, match="lr_factor"):
            train(model, opt, [0])
        assert_same(model, start)


def test_a_relative_scheduler_and_lr_factor_scale_a_scheduled_chain():
    opt = one_group(model := Net(), recipe(fx.warmup_linear(0.5, 1, 9)), lr_factor=0.5)
    lr_scheduler.LambdaLR(opt, lambda step: 0.25)
    assert_steps_as(model, opt, recipe(fx.warmup_linear(0.0625, 1, 9)))


@pytest.mark.parametrize("entries", [{"weight_decay": 0.0}, {"momentum": 0.5}, {"betas": (0.5, 0.9)}], ids=str)
def test_an_entry_overrides_a_schedule_of_another_keyword(entries):
    schedules = {"weight_decay": lambda step: 0.3, "momentum": lambda step: 0.8, "betas": (lambda step: 0.7, 0.99)}
    opt = one_group(model := Net(), recipe(**schedules), **entries)
    resumed = fx.Optimizer(model, recipe(**schedules))
    resumed.load_state_dict(saved_and_loaded(opt.state_dict()))
    assert_steps_as(model, resumed, recipe(**schedules | entries))


def test_a_saved_number_does_not_override_the_schedule_that_took_its_place():
    tx = recipe(weight_decay=lambda step: 0.5)
    opt = fx.Optimizer(model := Net(), tx)
    opt.load_state_dict(fx.Optimizer(model, recipe()).state_dict())
    assert_steps_as(model, opt, tx)


@pytest.mark.parametrize(
    "entries",
    [{"nesterov": False}, {"adamw_lr": 1e-3}, {"max_norm": 5}, {"maximize": True}, {"beta1": 0.5}, {"lr_factor": 2}],
    ids=str,
)
def test_an_entry_that_no_stage_would_read_is_refused(entries):
    with pytest.raises(ValueError, match=f"sets '{next(iter(entries))}'"):
        one_group(Net(), recipe(), **entries)
    (model, opt), (start, _) = twins()
    opt.param_groups[0].update(entries)
    with pytest.raises(ValueError, match=f"param group 0 sets '{next(iter(entries))}'"):
        train(model, opt, [0])
    assert_same(model, start)


def test_an_entry_of_a_branch_that_the_group_does_not_take_is_refused():
    with pytest.raises(ValueError, match="sets 'momentum'"):
        fx.Optimizer([{"params": {"up.bias": Net().up.bias}, "momentum": 0.5}], recipe())


def test_the_constructors_keywords_are_entries_of_every_group():
    opt = fx.Optimizer(Net(), recipe(), capturable=True, weight_decay=0.5)
    assert [(group["capturable"], group["weight_decay"]) for group in opt.param_groups] == [(True, 0.5)] * 2
    with pytest.raises(TypeError, match="'wd'"):
        fx.Optimizer(Net(), recipe(), wd=0.5)


def test_trainers_keys_pass_and_so_do_options_that_change_nothing():
    theirs = {"initial_lr": 0.1, "lr_scale": 0.5, "wd_mult": 0.0, "fused": True, "is_expert_parallel": False}
    opt = one_group(model := Net(), recipe(), nesterov=True, amsgrad=False, **theirs)
    assert all(theirs.items() <= group.items() for group in opt.param_groups)
    assert_steps_as(model, opt, recipe())


@pytest.mark.parametrize("kind", [float, lambda x: torch.tensor(x, dtype=torch.float64)], ids=["number", "tensor"])
def test_a_groups_lr_keeps_the_ratio_of_adamw_lr(kind):
    opt = one_group(model := Net(), recipe(0.02, adamw_lr=0.005), lr=kind(0.01))
    assert [float(group["lr"]) for group in opt.param_groups] == [0.01, 0.0025]
    assert_steps_as(model, opt, recipe(0.01, adamw_lr=0.0025))


def test_a_group_of_one_branch_has_the_lr_and_name_that_it_is_given():
    group = {"params": Net().head.named_parameters("head"), "lr": 0.01, "name": "head"}
    (group,) = fx.Optimizer([group], recipe(0.02, adamw_lr=0.005)).param_groups
    assert (group["lr"], group["name"]) == (0.01, "head")


@pytest.mark.parametrize("given_to", ["group", "chain"])
def test_a_scheduler_cuts_a_shared_tensor_lr_once_and_its_owner_still_sets_it(target, given_to):
    lr, model = torch.tensor(2**-5, device=target.device), Net().to(target.device)
    opt = one_group(model, recipe(), lr=lr) if given_to == "group" else fx.Optimizer(model, recipe(lr))
    hand = ByHand(model, recipe())
    scheduler = lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=0)
    scheduler.step(1.0)
    for seed, (change, rate) in enumerate([(lambda: scheduler.step(2.0), 2**-6), (lambda: lr.fill_(2**-8), 2**-8)]):
        change()
        train(model, opt, [seed])
        hand.step(recipe(rate), seed)
        assert [float(group["lr"]) for group in opt.param_groups] == [rate, rate]
    assert_same(model, hand.model)


def test_a_tensor_lr_takes_the_loaded_value_even_from_a_number():
    lr, model = torch.tensor(0.5), Net()
    opt = fx.Optimizer(model, recipe(lr))
    held = [group["lr"] for group in opt.param_groups]
    opt.load_state_dict(fx.Optimizer(model, recipe(0.125)).state_dict())
    assert [float(x) for x in (lr, *held)] == [0.125] * 3
    assert all(group["lr"] is x for group, x in zip(opt.param_groups, held, strict=True))


def test_every_group_has_a_name_of_its_own():
    model = Net()
    groups = [
        {"params": model.up.named_parameters("up"), "name": "up"},
        {"params": model.down.named_parameters("down")},
    ]
    opt = fx.Optimizer([*groups, {"params": model.head.named_parameters("head")}], recipe())
    assert [group["name"] for group in opt.param_groups] == ["up/muon", "up/adamw", "muon", "adamw", "adamw-2"]


def test_a_state_dict_of_other_groups_is_refused():
    model = Net()
    named = list(model.named_parameters())
    split = fx.Optimizer([{"params": named[:3], "weight_decay": 0.0}, {"params": named[3:]}], recipe())
    whole = fx.Optimizer(named, recipe())
    for source, target in ((split, whole), (whole, split)):
        with pytest.raises(ValueError, match="saved in other groups"):
            target.load_state_dict(source.state_dict())


def squares(update, leaf):
    return {"squares": update * update}


def to_length(sums, state, lr):
    return {"scale": -lr / sums.root("squares")}, state


def running_sum(batch, state, lr):
    return -lr * (total := state["total"] + batch), {"total": total}


@pytest.mark.parametrize(
    "stage",
    [
        lambda lr, **views: fx.reduction(squares, to_length, over="matrix", lr=lr, **views),
        lambda lr, **views: fx.matrixwise(
            running_sum, state=lambda *shape: {"total": torch.zeros(shape)}, lr=lr, **views
        ),
    ],
    ids=["reduction", "matrixwise"],
)
def test_a_scheduler_drives_the_lr_of_any_kind_of_stage_in_each_group(stage):
    model, views = Net(), {"up.*": fx.RowBlocks(8, 8)}
    model.up.bias = model.down.bias = None
    named = dict(model.named_parameters())
    groups = [{"params": {"up.weight": named.pop("up.weight")}}, {"params": named}]
    opt = fx.Optimizer(groups, stage(0.5, matrices=views))
    lr_scheduler.LambdaLR(opt, [lambda step: 0.5, lambda step: 0.25])
    apart = {"up": stage(0.25, matrices=views), "rest": stage(0.125)}
    assert_steps_as(model, opt, fx.partition(apart, lambda path, leaf: "up" if "up" in path else "rest"))


def test_an_lr_is_refused_where_no_stage_has_one():
    with pytest.raises(ValueError, match="sets 'lr'"):
        one_group(Net(), fx.momentum(), lr=0.1)


def test_a_stage_over_several_leaves_takes_its_lr_from_groups_that_agree():
    def normalized(lr):
        return fx.reduction(squares, to_length, segments="all", lr=lr)

    named = list((model := Net()).named_parameters())
    opt = fx.Optimizer([{"params": named[:3]}, {"params": named[3:]}], normalized(0.5))
    lr_scheduler.LambdaLR(opt, lambda step: 0.5)
    assert_steps_as(model, opt, normalized(0.25))
    opt.param_groups[1]["lr"] = 0.1
    with pytest.raises(ValueError, match="groups 0 and 1 differ in lr"):
        train(model, opt, [3])


def test_parameters_need_no_names_where_the_module_is_known():
    model = Net()
    opt = fx.Optimizer(model.head.parameters(), recipe(), model=model)
    opt.add_param_group({"params": [*model.embed.parameters(), *model.up.parameters(), *model.down.parameters()]})
    with pytest.raises(TypeError, match="cannot name"):
        opt.add_param_group({"params": nn.Parameter(torch.ones(2))})
    assert_steps_as(model, opt, recipe())


def test_a_group_that_is_refused_leaves_the_optimizer_as_it_was():
    model = Net()
    opt = fx.Optimizer(model.head.parameters(), recipe(), model=model)
    before = copy.deepcopy(opt.state_dict()["param_groups"])
    with pytest.raises(ValueError, match="nesterov"):
        opt.add_param_group({"params": model.up.parameters(), "nesterov": False})
    assert opt.state_dict()["param_groups"] == before


def test_a_module_is_routed_by_type_and_what_joins_it_later_by_name():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8, bias=False), nn.Linear(8, 9, bias=False))
    opt = fx.Optimizer(model, recipe())
    opt.add_param_group({"params": {"loss.up.weight": nn.Parameter(torch.ones(4, 4))}})
    assert [x["param_names"] for x in opt.param_groups] == [
        ["1.weight"],
        ["0.weight", "2.weight"],
        ["loss.up.weight"],
    ]
    opt.param_groups[1]["params"][0].grad = torch.full((9, 8), 2.0)
    opt.step()
    assert [float(x["norm"] > 0) for _, x in sorted(fx.clip_stats(opt.chain_state).items())] == [1, 0]


def test_a_state_that_was_routed_by_name_goes_on_so_where_the_module_is_given():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9))
    by_name, by_type = fx.Optimizer(model.named_parameters(), recipe()), fx.Optimizer(model, recipe())
    for source, target in ((by_name, copy.deepcopy(by_type)), (by_type, copy.deepcopy(by_name))):
        assert target.param_groups[0]["param_names"] != source.param_groups[0]["param_names"]
        target.load_state_dict(source.state_dict())
        assert target.param_groups[0]["param_names"] == source.param_groups[0]["param_names"]


def test_explain_shows_the_groups_and_the_routing():
    text = fx.Optimizer(Net(), recipe(adamw_lr=0.5)).explain()
    assert "  adamw (4 parameters): betas=(0.9, 0.999), capturable=False, eps=1e-08, lr=0.5" in text
    assert "up.weight: (16, 8) float32, as 1 of 16 × 8" in text
