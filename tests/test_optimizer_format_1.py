"""Checkpoints that 0.3.0 wrote go on as its unbroken run did, although today's routing differs."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import dmuon_fx as fx
from saved_run import FOLDER, STEPS, new_chain, new_model, shard, step_functional, step_optimizer, whole
from sharding.ranks import on_ranks
from small_net import saved_and_loaded

WEIGHTS = torch.load(FOLDER / "weights.pt", weights_only=True)


def saved(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=True)


def model_of(run):
    model = new_model()
    model.load_state_dict(WEIGHTS[run][0])
    return model


def assert_unbroken(model, run, steps):
    torch.testing.assert_close(whole(model), WEIGHTS[run][steps], rtol=0, atol=1e-10)


def test_a_functional_state_goes_on():
    model, state = model_of("functional"), saved("functional")
    step_functional(model, new_chain(scheduled=True), state, [STEPS])
    step_functional(model, new_chain(scheduled=True), saved_and_loaded(state), [STEPS + 1])
    assert_unbroken(model, "functional", 2)


@pytest.mark.parametrize("run", ["optimizer", "scheduled"])
@pytest.mark.parametrize("given", [torch.nn.Module.named_parameters, lambda model: model], ids=["names", "module"])
@pytest.mark.parametrize("used", [False, True])
def test_a_state_dict_goes_on_with_its_groups_also_after_it_is_saved_again(run, given, used):
    model, state_dict = model_of(run), saved(run)
    for steps in (1, 2):
        opt = fx.Optimizer(given(model), new_chain(run == "scheduled"))
        muon, adamw = opt.param_groups
        if used:
            assert opt.state
        opt.load_state_dict(state_dict)
        assert [x["param_names"] for x in (muon, adamw)] == [x["param_names"] for x in saved(run)["param_groups"]]
        model, opt = copy.deepcopy((model, opt))
        step_optimizer(model, opt, [STEPS + steps - 1])
        assert_unbroken(model, run, steps)
        state_dict = saved_and_loaded(opt.state_dict())


@pytest.mark.parametrize("run", ["optimizer", "scheduled"])
def test_a_state_dict_with_the_other_kind_of_lr_is_refused(run):
    with pytest.raises(ValueError, match="would be misread"):
        fx.Optimizer(new_model(), new_chain(run != "scheduled")).load_state_dict(saved(run))


@pytest.mark.parametrize("kept", [[], [3], [6]], ids=["none", "proj", "head"])
def test_parameters_that_had_no_state_yet_stay_in_their_groups(kept):
    state_dict = saved("optimizer")
    state_dict["state"] = {i: state_dict["state"][i] for i in kept}
    opt = fx.Optimizer(new_model(), new_chain())
    opt.load_state_dict(state_dict)
    assert [x["param_names"] for x in opt.param_groups] == [x["param_names"] for x in state_dict["param_groups"]]


def test_a_group_that_todays_routing_splits_is_whole_again():
    model, state_dict = model_of("optimizer"), saved("optimizer")
    groups = [{"params": map(model.get_parameter, x["param_names"])} for x in state_dict["param_groups"]]
    opt = fx.Optimizer(groups, new_chain(), model=model)
    assert len(opt.param_groups) == 3
    opt.load_state_dict(state_dict)
    assert [group["name"] for group in opt.param_groups] == ["muon", "adamw"]
    assert "routed as the loaded state was" in opt.explain()
    step_optimizer(model, opt, [STEPS])
    assert_unbroken(model, "optimizer", 1)


@pytest.mark.parametrize("flat", [False, True])
def test_torchs_helper_cannot_carry_another_routing_but_its_state_dict_loads_directly(flat):
    model, options = model_of("optimizer"), StateDictOptions(flatten_optimizer_state_dict=flat)
    opt, fresh = (fx.Optimizer(model, new_chain()) for _ in range(2))
    opt.load_state_dict(saved("optimizer"))
    state_dict = get_optimizer_state_dict(model, opt, options=options)
    # Some versions of torch miss the key themselves.
    messages = r"opt\.load_state_dict\(\)|state\.layers\.0\.|Missing optimizer state for parameter 'layers\.0\."
    with pytest.raises((ValueError, KeyError, RuntimeError), match=messages):
        set_optimizer_state_dict(model, fresh, state_dict, options=options)
    fresh.load_state_dict(state_dict)
    step_optimizer(model, fresh, [STEPS])
    assert_unbroken(model, "optimizer", 1)


def test_an_import_moves_the_run_to_todays_routing():
    opt = fx.Optimizer(new_model(), new_chain())
    report = fx.import_state(opt, saved("optimizer"))
    assert report.dropped == {"momentum.m": ["layers.0.latents", "layers.0.conv1d.weight"]}
    assert opt.chain_state["count"] == STEPS


def test_entries_that_were_ignored_stay_so():
    model, state_dict = model_of("optimizer"), saved("optimizer")
    state_dict["param_groups"][0] |= {"nesterov": False, "adamw_lr": 1.0}
    opt = fx.Optimizer(model, new_chain())
    opt.load_state_dict(state_dict)
    step_optimizer(model, opt, [STEPS])
    assert_unbroken(model, "optimizer", 1)


def resume_distributed(name, place):
    if name == "functional":
        model = place(model_of("functional"))
        state = fx.read_checkpoint(FOLDER / name, "state", model)
        step_functional(model, new_chain(scheduled=True), state, [STEPS])
        return assert_unbroken(model, "functional", 1)
    model, folder = place(model_of("optimizer")), FOLDER / name
    with tempfile.TemporaryDirectory() as scratch:
        again = [scratch]
        if dist.is_initialized():
            dist.broadcast_object_list(again)
        for steps in (1, 2):
            opt = fx.Optimizer(model, new_chain())
            opt.load_state_dict(fx.read_checkpoint(folder, "optimizer", model))
            step_optimizer(model, opt, [STEPS + steps - 1])
            assert_unbroken(model, "optimizer", steps)
            dcp.save({"optimizer": get_optimizer_state_dict(model, opt)}, checkpoint_id=(folder := again[0]))


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("name", ["functional", "optimizer", "flattened"])
def test_a_two_rank_checkpoint_goes_on_in_one_process(name):
    resume_distributed(name, lambda model: model)


@pytest.mark.slow
@on_ranks(2)
def test_a_two_rank_checkpoint_goes_on_on_two_ranks(device):
    for name in ("functional", "optimizer", "flattened"):
        resume_distributed(name, shard)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["optimizer", "flattened"])
def test_one_pipeline_stage_takes_its_share_and_the_count(name):
    model = model_of("optimizer")
    params = dict(model.head.named_parameters("head"))
    opt = fx.Optimizer(params, new_chain())
    opt.load_state_dict(fx.read_checkpoint(FOLDER / name, "optimizer", params))
    assert (opt.chain_state["count"], opt.param_groups[0]["lr"]) == (STEPS, 0.01)
    torch.testing.assert_close(opt.state[model.head.weight], saved("optimizer")["state"][6], rtol=0, atol=1e-12)


def test_a_key_that_the_checkpoint_lacks_is_refused():
    with pytest.raises(ValueError, match=r"nothing under 'optim'.*\['optimizer'\]"):
        fx.read_checkpoint(FOLDER / "optimizer", "optim", new_model())
