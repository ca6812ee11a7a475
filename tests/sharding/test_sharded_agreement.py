"""Ranks that disagree, or fail alone, all raise with nothing written, and can then go on together."""

from contextlib import contextmanager

import optree
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from sharded import alone, assert_matches, assert_replicas_identical, local, mesh_of, randn, recipe, shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dmuon_fx as fx
from trees import clone

SHAPES = {"w": (6, 8), "v": (6, 4), "bias": (6,)}


def by_rows(whole, device):
    return {path: shard(value, mesh_of(device), Shard(0)) for path, value in whole.items()}


def last():
    return dist.get_rank() == dist.get_world_size() - 1


@contextmanager
def refused(message, *trees, kind=ValueError):
    before = clone(trees)
    with pytest.raises(kind, match=message):
        yield
    torch.testing.assert_close(*(local_leaves(x) for x in (trees, before)), rtol=0, atol=0)
    dist.barrier()


def local_leaves(tree):
    return [local(x) for x in optree.tree_leaves(tree)]


@pytest.mark.parametrize("change", ["renamed", "frozen", "added", "reshaped", "rerouted"])
@pytest.mark.parametrize("steps_before", [0, 2])
@on_ranks(2, gpu=(2,))
def test_a_leaf_that_differs_on_one_rank_is_named_on_all(device, change, steps_before):
    whole, tx = randn(SHAPES, device), recipe()
    params, grads = by_rows(whole, device), by_rows(whole, device)
    state, expected = tx.init(params), tx.init(whole)
    for _ in range(steps_before):
        tx.step_(grads, state, params)

    odd_tx, odd, odd_grads = tx, dict(params), dict(grads)
    if last() and change == "renamed":
        odd["x"], odd_grads["x"] = odd.pop("v"), odd_grads.pop("v")
    elif last() and change == "frozen":
        odd["v"], odd_grads["v"] = torch.nn.Parameter(odd["v"], requires_grad=False), None
    elif not last() and change == "added":
        del odd["v"], odd_grads["v"]
    elif last() and change == "reshaped":
        odd["v"], odd_grads["v"] = (shard(whole["v"].T, mesh_of(device), Shard(0)) for _ in range(2))
    elif last() and change == "rerouted":
        odd_tx = recipe(labels=lambda path, _: "muon" if path == "w" else "adamw")
    odd_state = odd_tx.init(odd)
    with refused("leaf 'v'", odd, odd_state):
        odd_tx.step_(odd_grads, odd_state, odd)

    tx.step_(grads, state, params)
    whole_grads = clone(whole)
    for _ in range(steps_before + 1):
        tx.step_(whole_grads, expected, whole)
    assert_matches([params, state], [whole, expected])


@on_ranks(2)
def test_a_chain_that_differs_on_one_rank_is_refused_on_all(device):
    params = by_rows(randn(SHAPES, device), device)
    for tx in (recipe(nesterov=last()), recipe(schedule=fx.JORDAN if last() else fx.HALLEY)):
        with refused(r"ranks disagree on stage \d+ of the chain", params):
            tx.step_(clone(params), tx.init(params), params)


@pytest.mark.parametrize("form", ["number", "tensor", "schedule"])
@on_ranks(2, gpu=(2,))
def test_another_learning_rate_on_one_rank_is_refused_on_all(device, form):
    def chain(lr):
        forms = {"number": lr, "tensor": torch.tensor(lr, device=device), "schedule": lambda step: lr + 0 * step}
        return fx.chain(fx.replicated_over(), fx.muon(forms[form]))

    params, grads = randn(SHAPES, device), randn(SHAPES, device)
    chain(0.5).step_(grads, state := chain(0.5).init(params), params)
    with refused("ranks disagree on lr .* 0.5 on rank 0, but 0.25 on rank 1", params, state):
        chain(0.25 if last() else 0.5).step_(grads, state, params)
    assert_replicas_identical([params, state])


@on_ranks(2)
def test_another_workspace_limit_on_one_rank_is_refused_on_all(device):
    params, tx = by_rows(randn(SHAPES, device), device), recipe()
    with fx.workspace_limit(1 if last() else 1 << 30), refused("the workspace limit", params):
        tx.step_(clone(params), tx.init(params), params)


@on_ranks(2, gpu=(2,))
def test_a_check_that_fails_on_one_rank_raises_on_all(device):
    params, tx = by_rows(randn(SHAPES, device), device), recipe()
    tx.step_(grads := clone(params), state := tx.init(params), params)
    for bad, kind in [(torch.zeros(3, device=device), ValueError), ("text", TypeError)]:
        with refused("grads leaf 'v'" if last() else "on rank 1: grads leaf 'v'", params, state, kind=kind):
            tx.step_(grads | {"v": bad} if last() else grads, state, params)
    with refused("is missing", params, state):
        tx.step_(grads, state | {"momentum": {}} if last() else state, params)
    tx.step_(grads, state, params)
    assert state["count"] == 2


@pytest.mark.parametrize("kind", ["replicated_over", "Replicate", "plain"])
@on_ranks(2, gpu=(2,))
def test_a_gradient_that_one_replica_lacks_is_refused_on_all(device, kind):
    whole = randn(SHAPES, device)
    params = clone(whole) if kind == "replicated_over" else by_rows(whole, device)
    params["v"] = shard(whole["v"], mesh_of(device), Replicate()) if kind == "Replicate" else whole["v"]
    tx = fx.chain(fx.replicated_over(), recipe()) if kind == "replicated_over" else recipe()
    grads, state = clone(params), tx.init(params)
    with refused("'v' is None on some ranks, such as 1, but not on rank 0, so its replicas", params, state):
        tx.step_(grads | {"v": None} if last() else grads, state, params)
    tx.step_(grads | {"v": None}, state, params)
    assert_replicas_identical([params, state])


@on_ranks(4)
def test_a_shard_that_has_no_gradient_in_any_replica_counts_as_zero(device):
    mesh, whole, tx = mesh_of(device, 2, 2), randn({"w": (6, 8)}, device), recipe()
    params = {"w": shard(whole["w"], mesh, Replicate(), Shard(0))}
    tx.step_({"w": None if mesh.get_coordinate()[1] else params["w"].clone()}, tx.init(params), params)
    tx.step_({"w": torch.cat([whole["w"][:3], 0 * whole["w"][3:]])}, tx.init(whole), whole)
    assert_matches(params, whole)


@on_ranks(2, gpu=(2,))
def test_plain_tensors_that_differ_by_rank_are_refused_where_they_would_spoil_a_norm(device):
    params, tx = by_rows(randn(SHAPES, device), device), recipe()
    params["gain"], experts = torch.ones(9, device=device), randn({0: (2, 4, 6), 1: (2, 4, 6)}, device)
    params["experts"] = experts[dist.get_rank()]
    grads, state = clone(params), tx.init(params)
    tx.step_(grads | {"experts": 0 * grads["experts"]}, state, params)  # as for a layer behind a zero matrix
    with refused(r"'experts' is a plain tensor.*from_local", params, state):
        tx.step_(grads, state, params)
    fx.muon(0.1).step_(grads, fx.muon(0.1).init(params), params)  # it takes no norm across leaves


@on_ranks(2)
def test_replicas_whose_gradients_were_not_averaged_are_refused(device):
    params, tx = randn({"unsynced": (5, 4)}, device), fx.chain(fx.replicated_over(), fx.muon(0.1))
    own = [randn({"unsynced": (5, 4)}, device) for _ in range(2)][dist.get_rank()]
    with refused("differs between them. Average", params):
        tx.step_(own, tx.init(params), params)


@on_ranks(2)
def test_a_gradient_to_write_over_that_one_rank_lacks_is_refused_on_all(device):
    tx, whole = alone(fx.segment_clip(1.0, segments="all")), randn(SHAPES, device)
    params, grads = by_rows(whole, device), by_rows(whole, device) | {"v": None}
    tx.update_(grads, state := tx.init(params), params)
    assert_matches(grads, tx.update(whole | {"v": None}, tx.init(whole), whole)[0])
    grads = by_rows(whole, device) if last() else grads
    with refused("'v' is None on some ranks.*nowhere to write", grads, state):
        tx.update_(grads, state, params)


@on_ranks(2, gpu=(2,))
def test_a_placement_may_change_in_a_step_where_another_rank_has_no_gradient(device):
    mesh, tx = mesh_of(device), alone(fx.segment_clip(1e3), fx.scale_by_lr(1.0))
    ones = torch.ones(3, device=device)
    params = {"gain": shard(0 * ones, mesh, Replicate())}
    tx.step_({"gain": shard(ones, mesh, Replicate())}, state := tx.init(params), params)
    tx.step_({"gain": DTensor.from_local(ones, mesh, [Partial()]) if last() else None}, state, params)
    assert_matches(params, {"gain": -2 * ones})
    with refused("'gain' has different placements on ranks 0 and 1", params, state):
        tx.step_({"gain": DTensor.from_local(ones, mesh, [Partial() if last() else Replicate()])}, state, params)
