"""Plans for many ranks, made in one process: what one rank sends is what another expects."""

import math

import numpy as np
import optree
import pytest
import torch

import dmuon_fx as fx
from benchmarks.sharding import llama_3_8b
from dmuon_fx.plan.layout import Layout, RankGroup
from dmuon_fx.plan.planner import make_plan
from dmuon_fx.plan.tree import Leaf
from dmuon_fx.sharding import rounds
from dmuon_fx.sharding.owners import Exchange, cost, distribute
from dmuon_fx.sharding.traffic import traffic

MATRICES = {path: shape for path, shape in llama_3_8b().items() if "proj" in path}


@pytest.fixture(autouse=True)
def wire_in_16_bits(monkeypatch):
    monkeypatch.setattr(rounds, "wire_is_16_bits", lambda device: True)


def plan_on(rank, mesh_shape, shapes):
    """For leaves whose rows are cut by the mesh's last dimension."""
    ranks = tuple(range(math.prod(mesh_shape)))
    group, leaves = RankGroup(ranks, rank, None), []
    for path, shape in sorted(shapes.items()):
        layout = Layout(shape, group, mesh_shape, ranks, ((len(mesh_shape) - 1,), *[()] * (len(shape) - 1)))
        leaves.append(Leaf(len(leaves), path, torch.Size(shape), torch.float32, torch.device("meta"), layout))
    return distribute(make_plan(fx.newton_schulz().nodes, leaves, optree.tree_structure(dict.fromkeys(shapes, 0))))


def exchange_of(plan):
    return next(phase for phase in plan.phases if isinstance(phase, Exchange))


def largest_buffer(plan):
    """In bytes. Six are in flight, in half the workspace limit."""
    return 2 * max(max(round.size, *map(sum, round.splits)) for round in rounds.rounds_of(exchange_of(plan)))


@pytest.mark.parametrize("ranks", [8, 64, 256, 1024])
def test_llama_3_8b_is_balanced_and_its_buffers_fit_the_workspace(ranks):
    plan = plan_on(0, (ranks,), MATRICES)
    (flops,) = traffic(plan).flops.values()
    costs = [cost(job.block) for job in exchange_of(plan).jobs]
    assert len(costs) == len(MATRICES) and math.isclose(flops.sum(), sum(costs))
    assert flops.max() <= 1.1 * max(flops.mean(), *costs)
    assert largest_buffer(plan) <= 2**32 / 12


@pytest.mark.parametrize("mesh_shape", [(64, 1), (64, 8)], ids=str)
def test_buffers_fit_the_workspace_however_many_replicas_there_are(mesh_shape):
    assert largest_buffer(plan_on(0, mesh_shape, MATRICES)) <= 2**32 / 12


def test_all_ranks_together_send_at_most_four_bytes_a_parameter():
    sent = sum(traffic(plan_on(rank, (8,), MATRICES)).bytes_sent for rank in range(8))
    assert 3 < sent / sum(map(math.prod, MATRICES.values())) <= 4


@pytest.mark.parametrize("mesh_shape", [(7,), (3, 4), (5, 1)], ids=str)
def test_ranks_agree_on_every_split_and_every_offset_is_aligned(mesh_shape):
    sizes = np.random.default_rng(0).integers(1, 40, (12, 3)).tolist()
    shapes = {f"{i}.experts": tuple(size[i % 2 :]) for i, size in enumerate(sizes)}
    with fx.workspace_limit(200_000):
        plans = [rounds.rounds_of(exchange_of(plan_on(i, mesh_shape, shapes))) for i in range(math.prod(mesh_shape))]
    for views in zip(*plans, strict=True):
        sent, received, replied, returned = np.array([view.splits for view in views]).transpose(1, 0, 2)
        assert (sent == received.T).all() and (replied == returned.T).all()
        for view in views:
            boxes = [box for owned in view.owned for box in owned.received + owned.replied]
            assert all(item.offset % 8 == 0 for item in (*view.sent, *view.returned, *boxes))
            for owned in view.owned:
                numel = owned.block.rows * owned.block.cols
                assert sum(math.prod(box.shape) for box in owned.received) == numel
                assert sum(math.prod(box.shape) for box in owned.replied) == numel
