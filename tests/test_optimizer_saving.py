"""`fx.Optimizer`'s state dict: saved, loaded and refused."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import dmuon_fx as fx
import oracle
from small_net import Net, assert_same, listed_trace, loss_of, recipe, saved_and_loaded, train, twins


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


def test_a_state_dict_from_before_the_first_step_restarts_the_run():
    (model, opt), _ = twins()
    start = opt.state_dict()
    train(model, opt, range(2))
    opt.load_state_dict(start)
    assert opt.chain_state["count"] == 0
    assert not opt.state[model.up.weight]["momentum.m"].any()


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


def test_a_state_dict_of_a_newer_format_is_refused():
    (_, opt), _ = twins()
    saved = opt.state_dict()
    saved["param_groups"][0]["chain"] = '{"format": 3}'
    with pytest.raises(ValueError, match="newer dmuon_fx"):
        opt.load_state_dict(saved)
