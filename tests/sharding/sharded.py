"""Builds sharded trees on a rank, and compares them with whole tensors without gathering."""

from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
from unittest import mock

import optree
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

import dmuon_fx as fx
from trees import clone


@cache
def mesh_of(device, *shape):
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh(device, shape, mesh_dim_names=tuple("abc"[: len(shape)]))


def shard(x, mesh, *placements):
    return distribute_tensor(x.detach().clone(), mesh, placements, src_data_rank=None)


def shard_like(x, like):
    if x is None or not isinstance(like, DTensor):
        return x if x is None else x.detach().clone()
    return shard(x, like.device_mesh, *like.placements)


def local(x):
    return x.detach().to_local() if isinstance(x, DTensor) else x.detach()


def randn(shapes, device, dtype=torch.float64):
    return {path: torch.randn(shape, dtype=dtype).to(device) for path, shape in shapes.items()}


def alone(*parts):
    """A chain that a rank may also run on whole tensors, to compare with."""
    return fx.chain(fx.independent(), *parts)


def recipe(**options):
    return alone(fx.segment_clip(1.0), fx.muon(0.02, weight_decay=0.1, **options))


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
def collectives(before=lambda: None):
    """Records each call in the block as its name, its group's ranks and the bytes that it moves to or from others."""
    calls = []

    def recorded(name, bytes_of):
        original = getattr(dist, name)

        def call(*args, group, **options):
            assert not options.get("async_op"), "two communicators could be in flight at once"
            ranks = dist.get_process_group_ranks(group)
            moved = bytes_of(ranks.index(dist.get_rank()), *args, **options)
            calls.append(Collective(name, ranks, moved, args[0].dtype))
            before()
            return original(*args, group=group, **options)

        return call

    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    sizes = {
        "all_to_all_single": lambda me, _, source, gets, gives: (sum(gives) - gives[me]) * source.itemsize,
        gather: lambda me, target, source: target.nbytes - source.nbytes,
        "broadcast": lambda me, values, group_src: values.nbytes * (me != group_src),
        "all_reduce": lambda me, values, op=None: values.nbytes,
    }
    forbidden = mock.Mock(side_effect=AssertionError("made a process group"))
    with mock.patch.multiple(dist, new_group=forbidden, **{name: recorded(name, x) for name, x in sizes.items()}):
        yield calls


class Collective(NamedTuple):
    name: str
    ranks: list[int]
    bytes: int
    dtype: torch.dtype


def named(calls, *prefixes):
    return [call for call in calls if call.name.startswith(prefixes)]


def wire_in_16_bits():
    """As on a GPU."""
    return mock.patch("dmuon_fx.sharding.rounds.wire_is_16_bits", return_value=True)
