"""Inputs that have broken sharded Muon optimizers, and inputs that must be refused."""

import gc
import weakref

import optree
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from sharded import (
    alone,
    assert_matches,
    assert_replicas_identical,
    collectives,
    mesh_of,
    named,
    randn,
    recipe,
    shard,
    shard_like,
)
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import dmuon_fx as fx
import oracle

SHAPES = {"w": (7, 8), "v": (5, 6), "bias": (7,)}


def polar_of(x, **options):
    tx = fx.newton_schulz(schedule=fx.JORDAN, **options)
    return tx.update(x, tx.init(x))[0]


def diagonal(*values):
    return torch.tensor(values, dtype=torch.float64).diag()


def by_rows(whole, device):
    return {path: shard(value, mesh_of(device), Shard(0)) for path, value in whole.items()}


@pytest.mark.parametrize("dim", [0, 1])
@on_ranks(2, gpu=(2,))
def test_newton_schulz_sees_the_matrix_and_not_a_shard(device, dim):
    result = polar_of(shard(diagonal(3, 4).to(device), mesh_of(device), Shard(dim)))
    assert_matches(result, diagonal(0.722876, 1.119204).to(device), 1e-6)


@on_ranks(4)
def test_a_split_is_judged_on_the_whole_leaf(device):
    fused = shard(torch.vstack([diagonal(10, 10), diagonal(1, 1)]), mesh_of(device), Shard(0))
    assert_matches(polar_of(fused, matrices=fx.RowBlocks(2, 2)), diagonal(1.108111, 1.108111).repeat(2, 1), 1e-6)


@on_ranks(2, 3, 4, gpu=(2,))
def test_empty_and_uneven_shards_give_the_oracles_result_and_keep_the_global_shape(device):
    for shape in [(5, 8), (7, 8), (1, 9), (9, 1)]:
        for dim in (0, 1):
            x = torch.randn(shape, dtype=torch.float64).to(device)
            result = polar_of(shard(x, mesh_of(device), Shard(dim)))
            assert_matches(result, oracle.polar(x, fx.JORDAN))
            assert (result.placements, result.stride()) == ((Shard(dim),), x.stride())


@on_ranks(4)
def test_norms_count_each_element_once_over_mixed_meshes(device):
    grid, tx = mesh_of(device, 2, 2), fx.segment_clip(1.0, segments="all")
    for first, second in [(mesh_of(device), grid), (grid["a"], grid["b"]), (grid["b"], mesh_of(device))]:
        grads = {
            "sharded": shard(torch.tensor([3.0, 4.0]), first, Shard(0)),
            "replicated": shard(torch.tensor([12.0]), second, *[Replicate()] * second.ndim),
            "plain": torch.tensor([84.0]),
        }
        assert fx.clip_stats(tx.update(grads, tx.init(grads))[1])["all"]["norm"] == 85


@pytest.mark.parametrize("path", ["w", "bias", "copy", "plain"])
@on_ranks(2, 3, gpu=(2,))
def test_an_infinity_on_one_rank_skips_the_step_on_all(device, path):
    def spread(whole):
        copy = shard(whole["copy"], mesh_of(device), Replicate())
        return by_rows(whole, device) | {"copy": copy, "plain": whole["plain"].clone()}

    whole, *steps = (randn(SHAPES | {"copy": (3,), "plain": (3, 4)}, device) for _ in range(4))
    params, tx = spread(whole), recipe()
    state, expected = tx.init(params), tx.init(whole)
    for i, grads in enumerate(steps):
        sharded = spread(grads)
        if i != 1:
            tx.step_(grads, expected, whole)
        elif dist.get_rank() == 1:
            getattr(sharded[path], "_local_tensor", sharded[path])[0] = torch.inf
        tx.step_(sharded, state, params)
    assert state["skipped"] == 1
    assert_matches([params, state], [whole, expected | {"skipped": state["skipped"]}])


@pytest.mark.parametrize("guarded", [True, False])
@on_ranks(2, 3, gpu=(2,))
def test_a_gradient_missing_on_some_ranks_is_zero_there_and_missing_on_all_changes_nothing(device, guarded):
    tx = recipe() if guarded else alone(fx.momentum(), fx.segment_clip(0.1), fx.adamw_update(0.1, weight_decay=0.1))
    whole = randn(SHAPES | {"unused": (6, 4), "unused_bias": (6,)}, device)
    params = by_rows(whole, device)
    state, expected = tx.init(params), tx.init(whole)
    for step in range(3):
        whole_grads = {path: torch.randn_like(value) for path, value in whole.items()}
        if step:
            whole_grads |= {"unused": None, "unused_bias": None}
            for path in ("w", "bias"):
                whole_grads[path].chunk(dist.get_world_size())[step - 1].zero_()
        grads = {path: shard_like(grad, params[path]) for path, grad in whole_grads.items()}
        if dist.get_rank() == step - 1:
            grads |= {"w": None, "bias": None}
        tx.step_(whole_grads, expected, whole)
        if step == 1:
            tx.step_(grads, state, params)
        else:
            updates, state = tx.update(grads, state, params)
            fx.apply_updates_(params, updates)
    assert_matches([params, state], [whole, expected])


@on_ranks(2, gpu=(2,))
def test_a_frozen_parameter_is_not_exchanged_until_it_thaws(device):
    params = {"w": torch.nn.Parameter(by_rows(randn(SHAPES, device), device)["w"], requires_grad=False)}
    tx = recipe()
    for frozen in (True, False):
        params["w"].requires_grad_(not frozen)
        with collectives() as calls:
            updates, _ = tx.update({"w": None if frozen else params["w"].detach()}, tx.init(params), params)
        assert (updates["w"] is None, not named(calls, "all_to_all")) == (frozen, frozen)


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("op", ["sum", "avg"])
@on_ranks(2, 3, gpu=(2,))
def test_partial_gradients_are_summed_even_if_a_rank_has_none(device, op, missing):
    mesh, tx, whole = mesh_of(device), recipe(), randn(SHAPES, device)
    terms = [randn(SHAPES, device) for _ in range(mesh.size())]
    params = {path: shard(value, mesh, Replicate()) for path, value in whole.items()}
    grads = {path: DTensor.from_local(x.clone(), mesh, [Partial(op)]) for path, x in terms[dist.get_rank()].items()}
    if missing and dist.get_rank() == 0:
        grads = dict.fromkeys(grads)
    state, expected = tx.init(params), tx.init(whole)
    tx.step_(grads, state, params)
    divisor = mesh.size() if op == "avg" else 1
    tx.step_({path: sum(term[path] for term in terms[missing:]) / divisor for path in whole}, expected, whole)
    assert_matches([params, state], [whole, expected])
    assert_replicas_identical([params, state])
    assert all(grad is None or torch.equal(grad.to_local(), terms[dist.get_rank()][k]) for k, grad in grads.items())


@on_ranks(2)
def test_gradients_and_updates_with_other_placements_are_redistributed(device):
    mesh, tx, whole = mesh_of(device), recipe(), randn(SHAPES, device)
    params = by_rows(whole, device)
    grads = {
        "w": shard(whole["w"], mesh, Shard(1)),
        "v": DTensor.from_local(whole["v"] / 2, mesh, [Partial()]),
        "bias": shard(whole["bias"], mesh, Replicate()),
    }
    assert_matches(tx.update(grads, tx.init(params), params), tx.update(whole, tx.init(whole), whole))
    fx.apply_updates_(params, grads)
    assert_matches(params, {path: 2 * value for path, value in whole.items()})


@on_ranks(2, 3, gpu=(2,))
def test_gradients_that_are_written_over_keep_their_placements(device):
    mesh, tx, whole = mesh_of(device), recipe(), randn(SHAPES | {"mean": (4, 3), "gain": (5,)}, device)
    params = by_rows(whole, device) | {path: shard(whole[path], mesh, Replicate()) for path in ("mean", "gain")}
    grads = {
        "mean": DTensor.from_local(whole["mean"].clone(), mesh, [Partial("avg")]),
        "gain": DTensor.from_local(whole["gain"] / mesh.size(), mesh, [Partial()]),
        **{path: shard(whole[path], mesh, Shard(0)) for path in SHAPES},
    }
    if device == "cpu":  # gloo cannot gather a GPU's tensors
        grads["w"], grads["bias"] = shard(whole["w"], mesh, Shard(1)), shard(whole["bias"], mesh, Replicate())
        grads["v"] = DTensor.from_local(whole["v"] / mesh.size(), mesh, [Partial()])
    placements = {path: grad.placements for path, grad in grads.items()}
    tx.update_(grads, tx.init(params), params)
    assert {path: grad.placements for path, grad in grads.items()} == placements
    summed = {path: grad.redistribute(mesh, params[path].placements) for path, grad in grads.items() if path in SHAPES}
    summed |= {"mean": grads["mean"].to_local(), "gain": grads["gain"].to_local() * mesh.size()}
    assert_matches(summed, tx.update(whole, tx.init(whole), whole)[0])


@on_ranks(2, 3)
def test_a_gradient_to_redistribute_that_some_ranks_lack_is_refused_on_all(device):
    mesh, tx, whole = mesh_of(device), recipe(), randn({"crossed": (6, 6)}, device)
    params, grads = by_rows(whole, device), {"crossed": shard(whole["crossed"], mesh, Shard(1))}
    state, expected = tx.init(params), tx.init(whole)
    for _ in range(2):
        with pytest.raises(ValueError, match="'crossed' is None on some ranks"):
            tx.step_(grads if dist.get_rank() else {"crossed": None}, state, params)
        tx.step_(grads, state, params)
        tx.step_({"crossed": None}, state, params)
        for grad in (grads["crossed"].full_tensor(), None):
            tx.step_({"crossed": grad}, expected, whole)
    assert_matches([params, state], [whole, expected])


@on_ranks(2)
def test_replicated_over_runs_inside_a_compiled_step(device):
    tx, (params, grads) = fx.chain(fx.replicated_over(), recipe()), (randn(SHAPES, device) for _ in range(2))
    compiled = torch.compile(lambda *trees: tx.update(*trees), backend="aot_eager")
    assert_matches(compiled(grads, tx.init(params), params), recipe().update(grads, recipe().init(params), params))


@on_ranks(2)
def test_bad_input_is_refused_on_every_rank_with_nothing_written(device):
    mesh, tx, whole = mesh_of(device), recipe(), randn({"w": (8, 8)}, device)
    params = by_rows(whole, device)
    state = tx.init(params)
    half = torch.zeros(4, 8)
    for placement in (Partial(), _StridedShard(0, split_factor=2)):
        with pytest.raises(ValueError, match="'w' has the placement"):
            tx.init({"w": DTensor.from_local(half, mesh, [placement], shape=(8, 8), stride=(8, 1))})
    with pytest.raises(ValueError, match=r"'w' has a local shard of shape \(4, 8\)"):
        tx.init({"w": DTensor.from_local(half, mesh, [Shard(0)], shape=(6, 8), stride=(8, 1))})
    with pytest.raises(ValueError, match="'w' is a plain tensor but its parameter is a DTensor"):
        tx.step_(whole, state, params)
    for other in (whole, {"w": shard(whole["w"], mesh, Shard(1))}):
        with pytest.raises(ValueError, match=r"\['w'\] is a .* Call init\(\) after sharding"):
            tx.step_(params, tx.init(other), params)
    with pytest.raises(ValueError, match="plan must come from the parameters"):
        tx.update(params | {"v": None}, state)
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        tx.update({"w": params["w"].clone().requires_grad_()}, state, params)
    assert_matches([params, state], [whole, optree.tree_map(torch.zeros_like, tx.init(whole))], 0)


@pytest.mark.parametrize("call", ["step_", "update_", "apply_updates_"])
@on_ranks(2, gpu=(2,))
def test_a_backward_pass_that_needs_the_old_value_is_refused(device, call):
    param, grad, other = (shard(torch.ones(4, 3, device=device), mesh_of(device), Shard(0)) for _ in range(3))
    tx = fx.scale_by_lr(0.1)
    written, kept = (grad, param) if call == "update_" else (param, grad)
    stale, intact = ((other.requires_grad_() * x).sum() for x in (written, kept))
    if call == "apply_updates_":
        fx.apply_updates_(param, grad)
    else:
        getattr(tx, call)(grad, tx.init(param), param)
    intact.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@on_ranks(2, gpu=(2,))
def test_autograd_notices_a_step_on_a_dtensor_that_it_has_saved(device):
    param = shard(torch.randn(6, 8, device=device), mesh_of(device), Shard(0)).requires_grad_()
    loss, tx = (param * param).to_local().sum(), fx.muon(0.1)
    tx.step_(torch.ones_like(param), tx.init(param), param)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_no_cache_keeps_a_shard_alive(device):
    tx = fx.monitor(recipe())
    for rows in (4, 6):  # the second call is compared with the first, and then cached too
        params = {"w": shard(torch.randn(rows, 8).to(device), mesh_of(device), Shard(0))}
        updates, state = tx.update(params, tx.init(params), params)
        fx.apply_updates_(params, updates)
    trees = params, updates, state["momentum"]["m"]
    shards = [weakref.ref(tree["w"]._local_tensor) for tree in trees]
    del params, updates, state, trees
    gc.collect()
    assert [ref() for ref in shards] == [None] * 3
