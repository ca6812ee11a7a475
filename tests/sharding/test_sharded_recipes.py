"""The recipes, the monitor and the spike guard on several ranks, and `check_transform` there."""

import math

import optree
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from sharded import (
    alone,
    assert_matches,
    assert_replicas_identical,
    assert_steps_match,
    local,
    mesh_of,
    randn,
    shard,
    shard_like,
)
from test_sharded_layouts import scattered
from torch.distributed.tensor import DTensor, Shard

import dmuon_fx as fx
from examples.dion2 import dion2
from examples.soap import soap
from recipes import adamuon
from trees import clone

SHAPES = {"wide": (5, 9), "tall": (12, 4), "experts": (2, 4, 6)}
RECIPES = {
    "hyperball": fx.chain(fx.momentum(), fx.newton_schulz(), fx.hyperball(0.1)),
    "lamb": fx.chain(fx.scale_by_adam(), fx.scale_by_trust_ratio(), fx.scale_by_lr(0.1)),
    "adamuon": adamuon(0.1, 0.2),
    "soap": soap(0.1),
    "dion2": dion2(0.1),
}


def by_rows(device):
    return {path: shard(x, mesh_of(device), Shard(0)) for path, x in randn(SHAPES, device).items()}


@pytest.mark.parametrize("name", RECIPES)
@on_ranks(2, gpu=(1,))  # torch's full_tensor() crashes on gloo with CUDA tensors
def test_a_recipe_keeps_the_contract_on_dtensors(device, name):
    fx.testing.check_transform(RECIPES[name], by_rows(device), differentiable=False)


@pytest.mark.parametrize("name", RECIPES)
@on_ranks(2, gpu=(2,))
def test_a_sharded_recipe_moves_float32_parameters_as_one_process_does(device, name):
    start, *steps = (randn(SHAPES, device, torch.float32) for _ in range(3))
    tx, whole = alone(RECIPES[name]), clone(start)
    params = {path: shard(x, mesh_of(device), Shard(0)) for path, x in start.items()}
    state, whole_state = tx.init(params), tx.init(whole)
    for grads in steps:
        tx.step_(grads, whole_state, whole)
        tx.step_({path: shard_like(x, params[path]) for path, x in grads.items()}, state, params)
    moved = {path: x - shard_like(start[path], x) for path, x in params.items()}
    assert_matches(moved, {path: x - start[path] for path, x in whole.items()}, 3e-2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@on_ranks(4)
def test_check_transform_takes_any_layout(device, seed):
    tx = fx.chain(fx.segment_clip(1.0), RECIPES["hyperball"])
    fx.testing.check_transform(tx, scattered(randn(SHAPES, device), device, seed), differentiable=False)


@on_ranks(2)
def test_check_transform_takes_plain_tensors_under_a_process_group(device):
    fx.testing.check_transform(fx.chain(fx.replicated_over(), fx.muon(0.1)), differentiable=False)
    fx.testing.check_transform(fx.segment_clip(1.0))


@on_ranks(2)
def test_check_transform_catches_a_transform_that_sees_only_its_shard(device):
    def by_own_norm(updates, state, params):
        return optree.tree_map(lambda x: x / local(x).norm().item(), updates), state

    with pytest.raises(AssertionError, match="the ranks match one process"):
        fx.testing.check_transform(fx.from_functions(lambda _: {}, by_own_norm), by_rows(device))


@pytest.mark.parametrize("segments", [None, "all"])
@on_ranks(2, gpu=(2,))
def test_the_monitor_measures_whole_leaves(device, segments):
    whole = randn(SHAPES, device)
    assert_steps_match(alone(fx.monitor(fx.muon_update(0.1), segments)), whole, scattered(whole, device, 0))


@on_ranks(2, gpu=(2,))
def test_a_spike_on_one_rank_is_skipped_on_all(device):
    tx, mesh = fx.chain(fx.skip_spikes(patience=2), fx.muon(0.1)), mesh_of(device)
    params = {"w": shard(torch.randn(8, 4).to(device), mesh, Shard(0))}
    state, moved = tx.init(params), []
    for size in (1, 1, math.nan, 1000, 1, 1000, 1000, 1000):
        grad = torch.randn(4, 4).to(device) * (size if dist.get_rank() else 1)
        before = local(params["w"]).clone()
        tx.step_({"w": DTensor.from_local(grad, mesh, [Shard(0)])}, state, params)
        moved.append(not torch.equal(local(params["w"]), before))
    assert moved == [True, True, False, False, True, False, True, True]
    assert_replicas_identical(state)
