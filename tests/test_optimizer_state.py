"""`fx.Optimizer`'s state in a run: who holds it, restarts, and following its parameters."""

import copy
import pickle

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import dmuon_fx as fx
from small_net import ByHand, Net, assert_same, listed_trace, recipe, saved_and_loaded, train, twins


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_continues_alike_and_shares_nothing(duplicate):
    model = Net()
    opt = fx.Optimizer(model, recipe(fx.warmup_cosine(0.01, 1, 9), labels=fx.labels_from(model)))
    train(model, opt, range(2))
    other, other_opt = duplicate((model, opt))
    train(model, opt, range(2, 4))
    train(other, other_opt, range(2, 4))
    assert_same(model, other)


def test_the_state_is_not_allocated_by_the_round_trip_that_accelerate_makes_before_sharding(monkeypatch):
    assert fx.Optimizer(Net().to("meta"), recipe()).state_dict()["state"] == {}
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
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


def restart_in_place(opt, param):
    for value in opt.state[param].values():
        value.zero_()


def restart_by_assignment(opt, param):
    opt.state[param] = {}


@pytest.mark.parametrize(
    "restart",
    [lambda opt, p: opt.state.pop(p), lambda opt, p: opt.state[p].clear(), restart_in_place, restart_by_assignment],
    ids=["removed", "cleared", "zeroed", "replaced"],
)
def test_restarting_any_parameter_leaves_the_chains_count_and_schedule_alone(restart):
    tx = recipe(fx.warmup_linear(0.1, 20, 30))
    model = Net()
    opt, hand = fx.Optimizer(model, tx), ByHand(model, tx)
    for seed, (name, param) in enumerate(model.named_parameters()):
        restart(opt, param)
        for stage in ("momentum", "scale_by_adam"):
            for by_path in hand.state[stage].values():
                by_path.get(name, torch.zeros(())).zero_()
        train(model, opt, [seed])
        hand.step(tx, seed)
    assert opt.chain_state["count"] == 6
    assert_same(model, hand.model)


def test_clearing_the_whole_state_keeps_the_count_as_it_keeps_a_schedulers():
    (model, opt), _ = twins()
    train(model, opt, range(2))
    opt.state.clear()
    train(model, opt, [2])
    assert (opt.chain_state["count"], opt.state[model.up.bias]["scale_by_adam.count"]) == (3, 1)


def test_restarting_one_parameter_leaves_the_others_tensors_where_they_are():
    (model, opt), _ = twins()
    train(model, opt, [0])
    kept = opt.state[model.up.weight]["momentum.m"]
    del opt.state[model.down.weight]
    train(model, opt, [1])
    assert opt.state[model.up.weight]["momentum.m"] is kept


def test_state_that_belongs_to_no_parameter_outlives_every_entry_and_a_flattened_checkpoint():
    (model, opt), (other, other_opt) = twins(fx.chain(listed_trace(), recipe()))
    train(model, opt, range(2))
    before = copy.deepcopy(opt.chain_state["from_functions"])
    opt.state.clear()
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    saved = saved_and_loaded(get_optimizer_state_dict(model, opt, options=options))
    set_optimizer_state_dict(other, other_opt, saved, options=options)
    torch.testing.assert_close(other_opt.chain_state["from_functions"], before, rtol=0, atol=0)


def test_a_list_with_an_item_for_each_parameter_lies_in_their_entries():
    def update(updates, state, params):
        return updates, [total + updates[name] for total, name in zip(state, sorted(updates), strict=True)]

    totals = fx.from_functions(lambda params: [torch.zeros_like(params[name]) for name in sorted(params)], update)
    (model, opt), (_, other) = twins(totals)
    train(model, opt, [0])
    del opt.state[model.up.weight]
    other.load_state_dict(opt.state_dict())
    assert [bool(x.any()) for x in other.chain_state["from_functions"]["state"].values()] == [True] * 5 + [False]


def test_state_that_a_trainer_casts_is_brought_back_to_its_dtype():
    (model, opt), (plain, plain_opt) = twins()
    train(model, opt, [0])
    for entry in opt.state.values():
        entry.update({key: value.double() for key, value in entry.items()})
    train(model, opt, [1])
    train(plain, plain_opt, [0, 1])
    assert_same(model, plain)


@pytest.mark.gpu
def test_offloaded_state_resumes_and_returns_to_pinned_memory_when_a_trainer_moves_it():
    (model, opt), (resumed, resumed_opt) = twins(fx.chain(fx.offload_state(), recipe()), "cuda")
    train(model, opt, range(2))
    resumed.load_state_dict(model.state_dict())
    resumed_opt.load_state_dict(saved_and_loaded(opt.state_dict()))
    for seed, move in enumerate([torch.Tensor.cuda, lambda x: x.cpu().clone()]):
        for entry in resumed_opt.state.values():
            entry.update({key: move(value) for key, value in entry.items()})
        train(model, opt, [seed])
        train(resumed, resumed_opt, [seed])
        assert resumed_opt.state[resumed.up.weight]["momentum.m"].is_pinned()
    assert_same(model, resumed)


def grow_embedding(model):
    """In place, as transformers' resize_token_embeddings does."""
    model.embed.weight.data = torch.cat([model.embed.weight.data, torch.zeros(2, 8)])


def test_a_parameter_may_be_resized_after_the_state_was_read():
    (model, opt), (plain, plain_opt) = twins()
    assert len(opt.state) == 6
    for each in ((model, opt), (plain, plain_opt)):
        grow_embedding(each[0])
        train(*each, [0])
    assert_same(model, plain)


def test_a_parameter_that_is_resized_in_mid_run_is_refused_until_its_entry_is_deleted():
    (model, opt), _ = twins()
    train(model, opt, [0])
    grow_embedding(model)
    with pytest.raises(ValueError, match=r"'embed\.weight' is \(11, 8\).*delete its entry"):
        train(model, opt, [1])
    del opt.state[model.embed.weight]
    train(model, opt, [1])
    assert [opt.state[p]["scale_by_adam.count"] for p in (model.embed.weight, model.head.weight)] == [1, 2]
