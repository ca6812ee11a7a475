"""`fx.Optimizer`'s state: saved, loaded, copied, and following its parameters."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import dmuon_fx as fx
import oracle
from small_net import Net, assert_same, recipe, saved_and_loaded, train, twins


def halving_trace():
    def update(updates, state, params):
        trace = {path: 0.5 * state["trace"][path] + update for path, update in updates.items()}
        return trace, {"trace": trace}

    return fx.from_functions(lambda params: {"trace": {k: torch.zeros_like(p) for k, p in params.items()}}, update)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "tx",
    [recipe(fx.warmup_cosine(0.01, 2, 9)), recipe(state_dtype=torch.bfloat16), fx.chain(halving_trace(), recipe())],
    ids=["scheduled", "narrow", "from_functions"],
)
@pytest.mark.parametrize("used", [False, True])
def test_a_run_resumes_bit_for_bit_from_its_state_dict(target, tx, dtype, used):
    (model, opt), (resumed, resumed_opt) = twins(tx, target.device, dtype)
    train(model, opt, range(3))
    train(resumed, resumed_opt, [9] * used)
    resumed.load_state_dict(model.state_dict())
    resumed_opt.load_state_dict(saved_and_loaded(opt.state_dict()))
    train(model, opt, range(3, 6))
    train(resumed, resumed_opt, range(3, 6))
    assert_same(model, resumed)
    torch.testing.assert_close(resumed_opt.chain_state, opt.chain_state, rtol=0, atol=0)


def test_decay_of_bfloat16_weights_adds_up_across_checkpoints():
    weight = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    weight.grad, saved = torch.zeros_like(weight), None
    for _ in range(20):
        opt = fx.Optimizer({"weight": weight}, fx.adamw_update(1e-3, weight_decay=0.1))
        if saved:
            opt.load_state_dict(saved)
        for _ in range(10):  # too few to reach the next bfloat16 value
            opt.step()
        saved = saved_and_loaded(opt.state_dict())
    assert oracle.error(weight + opt.state[weight]["compensation.lost"], torch.full((4,), 0.9999**200)) < 1e-4
    assert (weight < 0.985).all()


def test_a_checkpoint_loads_into_another_state_dtype_and_parameter_order():
    (model, opt), (other, _) = twins()
    train(model, opt, range(2))
    narrow = fx.Optimizer(reversed(list(other.named_parameters())), recipe(state_dtype=torch.bfloat16))
    narrow.load_state_dict(opt.state_dict())
    expected = {path: m.bfloat16() for path, m in opt.chain_state["momentum"]["m"].items()}
    torch.testing.assert_close(narrow.chain_state["momentum"]["m"], expected, rtol=0, atol=0)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("flat", [False, True])
def test_torchs_checkpoint_helpers_resume_it_and_take_no_fake_step(steps, flat):
    (model, opt), (resumed, resumed_opt) = twins()
    for each in (model, resumed):
        each.down.bias.requires_grad_(False)
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    train(model, opt, range(steps))
    resumed.load_state_dict(model.state_dict())
    saved = saved_and_loaded(get_optimizer_state_dict(model, opt, options=options))
    set_optimizer_state_dict(resumed, resumed_opt, saved, options=options)
    assert opt.chain_state["count"] == resumed_opt.chain_state["count"] == steps
    train(model, opt, [5])
    train(resumed, resumed_opt, [5])
    assert_same(model, resumed)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_continues_alike_and_shares_nothing(duplicate):
    model = Net()
    opt = fx.Optimizer(model, recipe(fx.warmup_cosine(0.01, 1, 9), labels=fx.labels_from(model)))
    train(model, opt, range(2))
    other, other_opt = duplicate((model, opt))
    train(model, opt, range(2, 4))
    train(other, other_opt, range(2, 4))
    assert_same(model, other)


def test_the_state_is_not_allocated_by_asking_for_the_state_dict():
    opt = fx.Optimizer(Net(), recipe())
    opt.load_state_dict(opt.state_dict())
    assert opt.state_dict()["state"] == {}


@pytest.mark.parametrize("steps", [0, 2])
def test_the_state_follows_parameters_that_are_swapped(steps):
    (model, opt), (plain, plain_opt) = twins()
    train(model, opt, range(steps))
    new = copy.deepcopy(model)
    swap = dict(zip(model.parameters(), new.parameters(), strict=True))
    for group in opt.param_groups:
        group["params"] = [swap[param] for param in group["params"]]
    train(new, opt, range(steps, 4))
    train(plain, plain_opt, range(4))
    assert_same(new, plain)
    assert set(opt.state) == set(new.parameters())


@pytest.mark.parametrize("to", [torch.float64, torch.bfloat16, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_state_follows_a_model_that_is_moved_or_cast(to):
    (model, opt), _ = twins()
    train(model, opt, range(2))
    before = opt.chain_state["momentum"]["m"]["up.weight"].clone()
    model.to(to)
    after = opt.state[model.up.weight]
    assert after["momentum.m"].device == model.up.weight.device
    assert torch.equal(after["momentum.m"].float().cpu(), before)
    assert ("compensation.lost" in after) == (to == torch.bfloat16)
    train(model, opt, [2])
    assert opt.chain_state["count"] == 3


def test_a_model_built_on_the_meta_device_trains_once_it_has_storage():
    (plain, plain_opt), _ = twins()
    model = Net().to("meta")
    opt = fx.Optimizer(model, recipe())
    assert len(opt.state) == 6
    for param, value in zip(model.parameters(), plain.parameters(), strict=True):
        torch.utils.swap_tensors(param, copy.deepcopy(value))
    train(model, opt, [0])
    train(plain, plain_opt, [0])
    assert_same(model, plain)


def test_state_that_a_trainer_replaces_or_clears_is_what_the_next_step_uses():
    (model, opt), (plain, plain_opt) = twins()
    for each in ((model, opt), (plain, plain_opt)):
        train(*each, [0])
    for entry in opt.state.values():
        entry.update({key: value.clone() for key, value in entry.items()})
    opt.state[model.up.weight].clear()
    plain_opt.state[plain.up.weight]["momentum.m"].zero_()
    for each in ((model, opt), (plain, plain_opt)):
        train(*each, [1])
    assert_same(model, plain)


def test_a_state_dict_of_another_chain_or_model_is_refused_and_changes_nothing():
    (model, opt), (other, _) = twins()
    train(model, opt, [0])
    before = copy.deepcopy(opt.chain_state)
    wider = Net()
    wider.up, wider.down = nn.Linear(8, 12), nn.Linear(12, 8)
    adams = fx.partition({"muon": fx.adamw_update(0.5), "adamw": fx.adamw_update(0.5)}, fx.muon_labels)
    for source, source_opt, message in [
        (other, torch.optim.AdamW(other.parameters()), "param groups of"),
        (other, fx.Optimizer(other, adams), "this chain keeps"),
        (wider, fx.Optimizer(wider, recipe(0.5)), "not a tensor of shape"),
    ]:
        train(source, source_opt, [1])
        with pytest.raises(ValueError, match=message):
            opt.load_state_dict(source_opt.state_dict())
    torch.testing.assert_close(opt.chain_state, before, rtol=0, atol=0)
    assert opt.param_groups[0]["lr"] == 1e-2
