"""The 16-bit wire on ranks that share a GPU, while collectives and the work around them are held up at random."""

import random

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from sharded import (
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
from torch.distributed.tensor import Replicate, Shard

import dmuon_fx as fx
from trees import clone

SHAPES = {f"w{i}": (256, 256 if i % 2 else 384) for i in range(12)} | {"bias": (256,)}
# By name: the replicas, and the rate of the link between them.
LAYOUTS = {"fsdp": (1, None), "sharing": (2, 1e18), "recomputing": (2, 1.0)}


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(gpu=(2, 4))
def test_delays_change_no_bit(device, layout):
    replicas, rate = LAYOUTS[layout]
    mesh, rng = mesh_of(device, replicas, dist.get_world_size() // replicas), random.Random(dist.get_rank())
    whole, *steps = (randn(SHAPES, device, torch.float32) for _ in range(5))
    start, tx = {path: shard(x, mesh, Replicate(), Shard(0)) for path, x in whole.items()}, recipe()

    def hold_up():
        """The stream of the collective, or the step's own. Freed memory is overwritten meanwhile."""
        with torch.cuda.stream(rng.choice([torch.cuda.current_stream(), torch.cuda.default_stream()])):
            torch.cuda._sleep(rng.randrange(20_000_000))
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.full((1 << rng.randrange(16, 22),), torch.nan, device=device)

    def train(before):
        params, state = clone(start), tx.init(start)
        link = fx.link_rates(between_nodes=rate, node_size=mesh.size(1))  # each replica is a node
        with link, fx.workspace_limit(4 << 20), collectives(before) as calls:
            for grads in steps:
                tx.step_({path: shard_like(x, start[path]) for path, x in grads.items()}, state, params)
        return [params, state], calls

    (prompt, _), (delayed, calls) = train(lambda: None), train(hold_up)
    assert all(torch.equal(prompt[0][path].to_local(), delayed[0][path].to_local()) for path in SHAPES)
    assert_replicas_identical(delayed)
    assert bool(named(calls, "all_gather", "broadcast")) == (layout == "sharing")
    assert {call.dtype for call in named(calls, "all_to_all", "all_gather", "broadcast")} <= {torch.float16}

    expected = clone(whole)
    state = tx.init(expected)
    with fx.use_backend("torch"):
        for grads in steps:
            tx.step_(grads, state, expected)
    moved = {path: delayed[0][path] - start[path] for path in SHAPES}
    assert_matches(moved, {path: expected[path] - whole[path] for path in SHAPES}, 3e-2)
