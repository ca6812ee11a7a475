"""`fx.Optimizer`'s state: saved, loaded, copied, and following its parameters."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import dmuon_fx as fx
import oracle
from small_net import ByHand, Net, assert_same, loss_of, recipe, saved_and_loaded, train, twins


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


def test_the_state_is_not_allocated_by_the_round_trip_that_accelerate_makes_before_sharding(monkeypatch):
    assert fx.Optimizer(Net().to("meta"), recipe()).state_dict()["state"] == {}
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    opt = fx.Optimizer(Net(), recipe())
    opt.load_state_dict(opt.state_dict())
    assert opt.state_dict()["state"] == {}


def test_a_state_dict_from_before_the_first_step_restarts_the_run():
    (model, opt), _ = twins()
    start = opt.state_dict()
    train(model, opt, range(2))
    opt.load_state_dict(start)
    assert opt.chain_state["count"] == 0
    assert not opt.state[model.up.weight]["momentum.m"].any()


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
        (other, fx.Optimizer(other, fx.chain(fx.segment_clip(1.0), fx.adamw_update(0.5))), "saved in other groups"),
        (wider, fx.Optimizer(wider, recipe(0.5)), "not a tensor of shape"),
    ]:
        train(source, source_opt, [1])
        with pytest.raises(ValueError, match=message):
            opt.load_state_dict(source_opt.state_dict())
    torch.testing.assert_close(opt.chain_state, before, rtol=0, atol=0)
    assert opt.param_groups[0]["lr"] == 1e-2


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


def listed_trace():
    """Its state names no parameter, and part of it is too large to be saved as text."""

    def update(updates, state, params):
        total = state[0] + sum(update.sum() for update in updates.values())
        return {path: update * total.mean().cos() for path, update in updates.items()}, [total, state[1] + 1]

    return fx.from_functions(lambda params: [torch.zeros(2000), torch.zeros(())], update)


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


@pytest.mark.parametrize("prefix", ["_orig_mod", "module._orig_mod", "model"])
def test_names_with_a_prefix_and_in_another_order_are_matched(prefix):
    layers = [nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))) for _ in range(2)]
    opt = fx.Optimizer(reversed(list(layers[0].named_parameters(prefix))), recipe())
    other = fx.Optimizer(layers[1].named_parameters(), recipe())
    layers[0](torch.randn(5, 4)).square().sum().backward()
    opt.step()
    other.load_state_dict(opt.state_dict())
    for saved, loaded in zip(*(each.parameters() for each in layers), strict=True):
        torch.testing.assert_close(other.state[loaded], opt.state[saved], rtol=0, atol=0)


def test_renamed_parameters_go_by_position_unless_the_other_names_contradict_it():
    params = {name: nn.Parameter(torch.ones(3)) for name in "abc"}
    opt = fx.Optimizer(params, recipe())
    for size, param in enumerate(params.values()):
        param.grad = torch.full((3,), float(size))
    opt.step()
    renamed = fx.Optimizer(zip("abx", params.values(), strict=True), recipe())
    renamed.load_state_dict(opt.state_dict())
    torch.testing.assert_close(renamed.state[params["c"]], opt.state[params["c"]])
    with pytest.raises(ValueError, match="'x' is not in both"):
        fx.Optimizer(zip("bax", params.values(), strict=True), recipe()).load_state_dict(opt.state_dict())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda key, x: x.half() if x.is_floating_point() else x, r"cast to torch\.float16"),
        (lambda key, x: x.bfloat16(), r"count' .* cast to torch\.bfloat16"),
        (lambda key, x: None if key == "scale_by_adam.count" else x, "this chain keeps"),
    ],
    ids=["float16", "bfloat16 count", "no count"],
)
def test_a_state_that_a_saver_spoiled_is_refused(spoil, message):
    (model, opt), (_, other) = twins()
    train(model, opt, [0])
    saved = opt.state_dict()
    for i, entry in saved["state"].items():
        saved["state"][i] = {key: new for key, x in entry.items() if (new := spoil(key, x)) is not None}
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(saved)


def test_the_state_of_a_stage_that_the_chain_lacks_is_refused_but_a_clips_records_are_not():
    model = Net()
    plain = fx.Optimizer(model, fx.muon(0.01))
    clipped, traced = fx.Optimizer(model, recipe()), fx.Optimizer(model, fx.chain(listed_trace(), recipe()))
    for opt in (clipped, traced):
        train(model, opt, [0])
    plain.load_state_dict(clipped.state_dict())
    assert plain.chain_state["count"] == 1
    with pytest.raises(ValueError, match="belongs to no stage"):
        plain.load_state_dict(traced.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("order", [list, reversed])
def test_dcp_loads_into_a_fresh_optimizer_that_it_is_given_whole(tmp_path, order):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    opt, fresh = (fx.Optimizer(each(list(model.named_parameters())), recipe()) for each in (list, order))
    model(torch.randn(5, 4)).square().sum().backward()
    opt.step()
    dcp.save({"o": opt}, checkpoint_id=tmp_path)
    dcp.load({"o": fresh}, checkpoint_id=tmp_path)
    torch.testing.assert_close(fresh.chain_state, opt.chain_state, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("splits", [("all", "halves"), ("halves", "all"), ("halves", "head")], ids="-".join)
def test_a_flattened_checkpoint_resumes_on_another_pipeline_split(tmp_path, splits):
    parts = {"all": ["embed up down head"], "halves": ["embed up", "down head"], "head": ["embed up down", "head"]}
    tx = fx.chain(fx.segment_clip(None), fx.muon(fx.warmup_linear(0.1, 9, 20)))
    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def stages(model, split):
        modules = [nn.ModuleDict({name: getattr(model, name) for name in part.split()}) for part in parts[split]]
        return [(module, fx.Optimizer(module.named_parameters(), tx)) for module in modules]

    def flat(stages):
        return {key: x for stage in stages for key, x in get_optimizer_state_dict(*stage, options=options).items()}

    def step(model, stages, seed):
        model.zero_grad()
        loss_of(model, seed).backward()
        for _, opt in stages:
            opt.step()

    before = stages(model := Net(), splits[0])
    for seed in range(5):
        step(model, before, seed)
    dcp.save(flat(before), checkpoint_id=tmp_path)
    after = stages(resumed := copy.deepcopy(model), splits[1])
    dcp.load(loaded := flat(after), checkpoint_id=tmp_path)
    for stage in after:
        set_optimizer_state_dict(*stage, loaded, options=options)
    step(model, before, 5)
    step(resumed, after, 5)
    assert [opt.chain_state["count"] for _, opt in after] == [6] * len(after)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("segments", [None, "all"])
def test_a_resumed_run_may_add_or_drop_a_monitor_and_keeps_its_average_of_norms(segments):
    tx = fx.chain(fx.skip_spikes(), recipe())
    (model, opt), (plain, plain_opt) = twins(tx)
    for seed, next_tx in enumerate([fx.monitor(tx, segments), tx]):
        train(model, opt, [seed])
        state_dict, opt = saved_and_loaded(opt.state_dict()), fx.Optimizer(model.named_parameters(), next_tx)
        opt.load_state_dict(state_dict)
    train(plain, plain_opt, range(2))
    torch.testing.assert_close((model.state_dict(), opt.chain_state), (plain.state_dict(), plain_opt.chain_state))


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


def test_a_state_dict_of_a_newer_format_is_refused():
    (_, opt), _ = twins()
    saved = opt.state_dict()
    saved["param_groups"][0]["chain"] = '{"format": 3}'
    with pytest.raises(ValueError, match="newer dmuon_fx"):
        opt.load_state_dict(saved)
