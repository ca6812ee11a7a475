"""Builds sharded trees on a rank, and compares them with whole tensors without gathering."""

import inspect
from collections import Counter
from contextlib import contextmanager
from functools import cache
from unittest import mock

import optree
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

import dmuon_fx as fx
from trees import clone

# Every rank has the whole tensor, so none needs to send it. Before torch 2.7, rank 0 always does.
_LOCALLY = {"src_data_rank": None} if "src_data_rank" in inspect.signature(distribute_tensor).parameters else {}


@cache
def mesh_of(device, *shape):
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh(device, shape, mesh_dim_names=tuple("abc"[: len(shape)]))


def shard(x, mesh, *placements):
    return distribute_tensor(x.detach().clone(), mesh, placements, **_LOCALLY)


def shard_like(x, like):
    if x is None or not isinstance(like, DTensor):
        return x if x is None else x.detach().clone()
    return shard(x, like.device_mesh, *like.placements)


def local(x):
    return x.detach().to_local() if isinstance(x, DTensor) else x.detach()


def randn(shapes, device, dtype=torch.float64):
    return {path: torch.randn(shape, dtype=dtype).to(device) for path, shape in shapes.items()}


def recipe(**options):
    return fx.chain(fx.segment_clip(1.0), fx.muon(0.02, weight_decay=0.1, **options))


def assert_matches(actual, expected, tolerance=1e-8):
    """Each shard is its part of the whole, to a tolerance relative to the whole's norm."""
    paths, values, tree = optree.tree_flatten_with_path(actual)
    for path, value, whole in zip(paths, values, tree.flatten_up_to(expected), strict=True):
        assert (value.shape, value.dtype) == (whole.shape, whole.dtype), path
        distance = (local(value).double() - local(shard_like(whole, value)).double()).norm()
        assert distance <= tolerance * whole.double().norm(), (path, distance / whole.double().norm())


def assert_replicas_identical(tree):
    mine = []
    for i, x in enumerate(optree.tree_leaves(tree)):
        places = zip(x.device_mesh.get_coordinate(), x.placements, strict=True) if isinstance(x, DTensor) else ()
        mine.append(((i, *(at for at, placement in places if not placement.is_replicate())), local(x).tolist()))
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    seen = {}
    for key, values in (entry for entries in everyone for entry in entries):
        assert seen.setdefault(key, values) == values, key


def assert_steps_match(tx, whole, params, tolerance=1e-8, steps=2, single=None, grads_of=torch.randn_like):
    """`update`, `update_` and `step_` on `params` all follow `single`, by default `tx`, on the `whole` tensors."""
    single = single or tx
    expected_state, pure_state, state, pure = single.init(whole), tx.init(params), tx.init(params), params
    params = {path: shard_like(whole[path], param) for path, param in params.items()}
    for _ in range(steps):
        whole_grads = {path: grads_of(param) for path, param in whole.items()}
        grads = {path: shard_like(grad, params[path]) for path, grad in whole_grads.items()}
        expected, expected_state = single.update(whole_grads, expected_state, whole)
        updates, pure_state = tx.update(grads, pure_state, pure)
        overwritten, own_state = clone((grads, state))
        tx.update_(overwritten, own_state, params)
        rounded = {path: x.to(grads[path].dtype) for path, x in expected.items()}
        assert_matches([overwritten, own_state], [rounded, expected_state], tolerance)
        tx.step_(grads, state, params)
        whole, pure = fx.apply_updates(whole, expected), fx.apply_updates(pure, updates)
        assert_matches(updates, expected, tolerance)
        assert_matches(grads, whole_grads, 0)
    assert_matches([pure, pure_state, params, state], [whole, expected_state] * 2, tolerance)
    assert_replicas_identical([pure, pure_state, params, state])


@contextmanager
def collectives():
    """Counts the calls in the block, and the bytes that this rank sends to others by all-to-all."""
    counts, all_to_all, all_reduce = Counter(), dist.all_to_all_single, dist.all_reduce

    def count_all_to_all(target, source, gets, gives, group, async_op):
        counts.update(all_to_all=1, bytes=(sum(gives) - gives[dist.get_rank(group)]) * source.itemsize)
        return all_to_all(target, source, gets, gives, group, async_op)

    def count_all_reduce(*args, **kwargs):
        counts.update(all_reduce=1)
        return all_reduce(*args, **kwargs)

    with mock.patch.multiple(dist, all_to_all_single=count_all_to_all, all_reduce=count_all_reduce):
        yield counts


@contextmanager
def wire_in_16_bits():
    """As on a GPU. Plans made before or inside the block are not reused across its border."""
    caches = {name: fx.cache.LruCache(4) for name in ("_bindings", "_shared_plans")}
    with mock.patch("dmuon_fx.sharding.rounds.wire_is_16_bits", return_value=True):  # noqa: SIM117
        with mock.patch.multiple(fx.runtime.binding, **caches):
            yield
