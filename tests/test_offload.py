"""State and parameters in host memory, with the GPU doing the work."""

import copy
import io

import optree
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

import dmuon_fx as fx
import oracle
from sharding.ranks import on_ranks
from trees import assert_identical, clone, random_like

RECIPE = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, weight_decay=0.1))
OFFLOADED = fx.chain(RECIPE, fx.offload_state())


def model(device):
    shapes = {"weight": (64, 96), "embed": (50, 64), "bias": (64,)}
    return {path: torch.randn(shape).to(device) for path, shape in shapes.items()}


def local(x):
    return x.to_local() if isinstance(x, DTensor) else x


def on_cpu(tree):
    return optree.tree_map(lambda x: local(x.detach()).to("cpu", copy=True), tree)


def moments(state):
    return optree.tree_leaves([state["momentum"]["m"], state["scale_by_adam"]["m"], state["scale_by_adam"]["v"]])


def take_step(call, tx, grads, state, params):
    if call == "step_":
        tx.step_(grads, state, params)
        return state
    if call == "update_":
        tx.update_(updates := clone(grads), state, params)
    else:
        updates, state = tx.update(grads, state, params)
    fx.apply_updates_(params, updates)
    return state


def test_on_the_cpu_it_changes_nothing():
    params = model("cpu")
    assert_identical(*(tx.update(params, tx.init(params), params) for tx in (OFFLOADED, RECIPE)))


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["step_", "update", "update_"])
@pytest.mark.parametrize("memory", ["pinned", "pageable", "device"])
def test_offloaded_state_takes_the_same_steps_and_is_whole_when_the_call_returns(call, memory, target):
    params = model("cuda")
    expected, expected_state = clone(params), RECIPE.init(params)
    state = RECIPE.init(params) if memory == "device" else OFFLOADED.init(params)
    assert all(x.is_pinned() != (memory == "device") for x in moments(state))
    state = clone(state) if memory == "pageable" else state
    for step in range(4):
        grads = random_like(params) | ({"bias": None} if step == 2 else {})
        expected_state = take_step(call, RECIPE, grads, expected_state, expected)
        torch.cuda._sleep(10**7)  # so that the GPU lags behind the host
        state = take_step(call, OFFLOADED, grads, state, params)
        seen = clone(moments(state))
        assert all(x.is_cpu != (memory == "device") for x in seen)
        assert_identical(on_cpu([seen, state, params]), on_cpu([moments(expected_state), expected_state, expected]))


@pytest.mark.gpu
def test_offloaded_state_follows_the_oracle_and_takes_no_device_memory(target):
    params, grads = ({"embed": torch.randn(4096, 1024, device="cuda")} for _ in range(2))
    tx, expected = fx.chain(fx.adamw_update(0.1), fx.offload_state()), clone(params["embed"]).double()
    rule, before = oracle.adamw(0.1), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    state = tx.init(params)
    assert torch.cuda.max_memory_allocated() - before < 1 << 20
    for _ in range(2):
        tx.step_(grads, state, params)
    assert torch.cuda.memory_allocated() - before < 1 << 20
    assert not target.gpu_kernels or torch.cuda.max_memory_allocated() - before < 1 << 20
    for _ in range(2):
        expected += rule(grads["embed"], expected)
    assert oracle.error(params["embed"], expected) < 1e-6
    assert "32.0 MiB of state" in tx.explain(params)


@pytest.mark.gpu
def test_a_branch_offloads_its_own_leaves_and_all_kinds_of_large_state(target):
    def smooth(x, state):
        return x + state["last"], {"last": x}

    def chain(*marker):
        whole = fx.matrixwise(smooth, state=lambda rows, cols: {"last": torch.ones(rows, cols)})
        delay = fx.from_functions(lambda p: optree.tree_map(torch.ones_like, p), lambda u, old, _: (old, u))
        branches = {"muon": fx.chain(whole, delay, *marker), "adamw": fx.momentum()}
        return fx.partition(branches, fx.muon_labels)

    results = []
    for tx in (chain(), chain(fx.offload_state())):
        torch.manual_seed(0)
        params = model("cuda")
        state = tx.init(params)
        for _ in range(3):
            tx.step_(random_like(params), state, params)
        results.append(on_cpu([params, state]))
    assert_identical(*results)
    assert all(x.is_pinned() for x in optree.tree_leaves([state["smooth"], state["from_functions"]]))
    assert state["momentum"]["m"]["bias"].is_cuda


@pytest.mark.gpu
def test_a_derivative_passes_through_offloaded_state():
    params, grads = model("cuda"), model("cuda")

    def slope(tx):
        def total(scale, state):
            for _ in range(2):
                updates, state = tx.update({k: g + scale for k, g in grads.items()}, state, params)
            return updates["bias"].sum()

        return torch.func.grad(total)(torch.tensor(0.5, device="cuda"), tx.init(params))

    assert_identical(slope(OFFLOADED), slope(RECIPE))


@pytest.mark.gpu
def test_an_optimizer_loads_a_checkpoint_from_the_device_into_the_host(target):
    layer = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).cuda()
    twin = copy.deepcopy(layer)
    plain, offloaded = fx.Optimizer(layer, RECIPE), fx.Optimizer(twin, OFFLOADED)
    for ours, theirs in zip(layer.parameters(), twin.parameters(), strict=True):
        ours.grad = theirs.grad = torch.randn_like(ours)
    plain.step()
    torch.save(plain.state_dict(), file := io.BytesIO())
    twin.load_state_dict(layer.state_dict())
    offloaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    plain.step()
    offloaded.step()
    assert_identical(twin.state_dict(), layer.state_dict())
    assert all(x.is_pinned() for x in moments(offloaded.chain_state))


@pytest.mark.parametrize("call", ["step_", "update"])
@on_ranks(gpu=(1, 2))
def test_sharded_moments_keep_their_placements_on_the_host(device, call):
    mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
    params, grads = ({k: distribute_tensor(x, mesh, [Shard(0)]) for k, x in model(device).items()} for _ in range(2))
    expected, expected_state, state = clone(params), RECIPE.init(params), OFFLOADED.init(params)
    for _ in range(3):
        expected_state = take_step(call, RECIPE, grads, expected_state, expected)
        state = take_step(call, OFFLOADED, grads, state, params)
    assert all(x.placements == (Shard(0),) and x.to_local().is_pinned() for x in moments(state))
    assert_identical(on_cpu([params, state]), on_cpu([expected, expected_state]))


@pytest.mark.parametrize("pinned", [True, False])
@on_ranks(gpu=(1, 2))
def test_fsdp2_with_cpu_offload_trains_and_resumes_as_on_the_gpu(device, pinned, tmp_path):
    mesh, x = init_device_mesh(device, (torch.distributed.get_world_size(),)), torch.randn(16, 96, device=device)
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(fx.warmup_cosine(0.02, 0, 10), weight_decay=0.1))

    def build(**policy):
        torch.manual_seed(0)
        net = torch.nn.Sequential(*(torch.nn.Linear(96, 96) for _ in range(3)))
        fully_shard(net, mesh=mesh, **policy)
        return net, fx.Optimizer(net.named_parameters(), tx)

    def train(net, optimizer):
        for _ in range(2):
            net(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    (net, optimizer), (offloaded, first) = build(), build(offload_policy=CPUOffloadPolicy(pin_memory=pinned))
    train(net, optimizer)
    train(offloaded, first)
    assert all(local(value).is_pinned() for value in optree.tree_leaves(first.chain_state))
    assert "cpu" not in tx.explain(dict(offloaded.named_parameters())).splitlines()[0]
    dcp.save(get_optimizer_state_dict(offloaded, first), checkpoint_id=tmp_path)
    second = fx.Optimizer(offloaded.named_parameters(), tx)
    dcp.load(saved := get_optimizer_state_dict(offloaded, second), checkpoint_id=tmp_path)
    set_optimizer_state_dict(offloaded, second, saved)
    train(net, optimizer)
    train(offloaded, second)
    assert_identical(on_cpu(list(offloaded.parameters())), on_cpu(list(net.parameters())))
    train(net, optimizer)
    with fx.workspace_limit(100_000):  # only some of the gradients are copied to the GPU
        train(offloaded, second)
    torch.testing.assert_close(*(on_cpu(list(x.parameters())) for x in (offloaded, net)), rtol=0, atol=1e-4)
