"""The state of a matrixwise stage lives with the matrices' owners, and loads on any other layout."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, run_on_ranks
from sharded import (
    assert_matches,
    assert_replicas_identical,
    collectives,
    local,
    mesh_of,
    named,
    randn,
    shard,
    shard_like,
)
from test_sharded_checkpoints import LAYOUTS
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import Shard

import dmuon_fx as fx

SHAPES = {"a": (7, 8), "b": (6, 4), "qkv": (12, 5), "experts": (4, 4, 6), "odd_experts": (3, 4, 2)}


def whiten(batch, state):
    gram = 0.9 * state["gram"] + batch @ batch.mT
    return torch.linalg.solve(gram, batch), {"gram": gram, "steps": state["steps"] + 1}


def first(rows, cols):
    return {"gram": torch.eye(rows), "steps": 0}


def chain(*markers):
    stage = fx.matrixwise(whiten, state=first, matrices={"qkv": fx.RowBlocks(8, 4)})
    return fx.chain(*markers, fx.momentum(), stage, fx.scale_by_lr(0.1))


def seeded(seed):
    torch.manual_seed(seed)
    return randn(SHAPES, "cpu")


def start(layout):
    tx = chain(fx.replicated_over()) if layout == "ddp" else chain()
    params = {path: LAYOUTS.get(layout, torch.clone)(value) for path, value in seeded(99).items()}
    return tx, {"params": params, "state": tx.init(params)}


def train(tx, run, steps):
    for step in steps:
        grads = {path: shard_like(grad, run["params"][path]) for path, grad in seeded(step).items()}
        if step % 2:
            updates, run["state"] = tx.update(grads | {"b": None}, run["state"], run["params"])
            fx.apply_updates_(run["params"], updates)
        else:
            tx.step_(grads, run["state"], run["params"])
    return run


def save(folder, layout):
    run = train(*start(layout), range(3))
    dcp.save(run, checkpoint_id=folder)
    held = torch.tensor([local(x).numel() for x in run["state"]["whiten"]["gram"].values()])
    dist.all_reduce(held)
    assert held.tolist() == [x.numel() for x in run["state"]["whiten"]["gram"].values()]


def resume(folder, layout):
    tx, run = start(layout)
    dcp.load(run, checkpoint_id=folder)
    assert_matches(train(tx, run, [3, 4])["params"], train(*start("plain"), range(5))["params"])
    assert_replicas_identical(run["params"])


@pytest.mark.parametrize(("size", "layout"), [(2, "rows"), (4, "hsdp"), (2, "ddp")])
def test_one_rank_holds_each_matrixs_state_and_it_resumes_on_any_layout(tmp_path, size, layout):
    run_on_ranks(size, save, folder=tmp_path, layout=layout)
    for other in [(2, "plain"), (2, "columns"), (2, "ddp"), (4, "strided")]:
        run_on_ranks(other[0], resume, folder=tmp_path, layout=other[1])


def with_an_optimizer(folder, layout, steps):
    model = torch.nn.ParameterDict({path: LAYOUTS[layout](value) for path, value in seeded(99).items()})
    opt = fx.Optimizer(dict(model.named_parameters()), chain())
    if steps[0]:
        dcp.load(
            saved := {"model": model.state_dict(), "opt": get_optimizer_state_dict(model, opt)}, checkpoint_id=folder
        )
        set_optimizer_state_dict(model, opt, saved["opt"])
    for step in steps:
        for path, grad in seeded(step).items():
            model[path].grad = None if step % 2 and path == "b" else shard_like(grad, model[path])
        opt.step()
    assert_matches(dict(model.items()), train(*start("plain"), range(steps[-1] + 1))["params"])
    if not steps[0]:
        dcp.save({"model": model.state_dict(), "opt": get_optimizer_state_dict(model, opt)}, checkpoint_id=folder)


def test_an_optimizer_resumes_it_on_another_layout(tmp_path):
    run_on_ranks(2, with_an_optimizer, folder=tmp_path, layout="rows", steps=[0, 1])
    run_on_ranks(4, with_an_optimizer, folder=tmp_path, layout="hsdp", steps=[2, 3])


@on_ranks(2, gpu=(2,))
def test_local_experts_and_their_state_stay_where_they_are(device):
    whole, tx = randn({"experts": (4, 4, 6)}, device), fx.matrixwise(whiten, state=first)
    grads = {"experts": shard(whole["experts"], mesh_of(device), Shard(0))}
    with collectives() as calls:
        updates, state = tx.update(grads, tx.init(grads))
    expected, expected_state = tx.update(whole, tx.init(whole))
    assert_matches(updates, expected)
    gram = expected_state["whiten"]["gram"]["experts"].chunk(2)[dist.get_rank()]
    torch.testing.assert_close(local(state["whiten"]["gram"]["experts"]), gram)
    assert not named(calls, "all_to_all")


@on_ranks(2)
def test_a_state_that_is_not_this_ranks_part_is_refused_on_all(device):
    tx, run = start("ddp")
    everyone = [None, None]
    dist.all_gather_object(everyone, run["state"])
    for state in (everyone[0], start("plain")[1]["state"]):  # as if rank 0 alone had saved, or one process
        with pytest.raises(ValueError, match="owners hold"):
            tx.step_(seeded(0), state, run["params"])


@on_ranks(2)
def test_a_function_that_raises_on_its_owner_raises_on_all(device):
    def fails_to_converge(batch):
        if not batch.is_meta and batch.shape[-1] == 8:
            raise ArithmeticError("no convergence")
        return batch

    grads = {path: shard(x, mesh_of(device), Shard(0)) for path, x in seeded(0).items()}
    tx = fx.chain(fx.matrixwise(fails_to_converge), fx.normwise(torch.reciprocal))
    with pytest.raises(Exception, match="no convergence"), fx.workspace_limit(1):
        tx.update(grads, tx.init(grads))
    dist.barrier()
