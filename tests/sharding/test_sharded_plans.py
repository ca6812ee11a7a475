"""Plans for many ranks, made in one process on torch's fake backend."""

import math

import numpy as np
import pytest
from sharded import wire_in_16_bits
from torch.distributed.tensor import Replicate, Shard

import dmuon_fx as fx
from benchmarks.sharding import dtensor, fake_world, llama_3_8b
from dmuon_fx.sharding.costs import current_link, flops
from dmuon_fx.sharding.owners import Exchange
from dmuon_fx.sharding.rounds import rounds_of
from dmuon_fx.sharding.traffic import assignments_of, flops_by_rank, traffic

MATRICES = {path: shape for path, shape in llama_3_8b().items() if "proj" in path}
SIZE = sum(map(math.prod, MATRICES.values()))


@pytest.fixture(autouse=True)
def on_a_16_bit_wire():
    with wire_in_16_bits():
        yield


def plan_on(rank, replicas, shards):
    with fake_world("cpu", replicas, shards, rank=rank) as mesh:
        tree = {path: dtensor(shape, mesh, [Replicate(), Shard(0)], "meta") for path, shape in MATRICES.items()}
        return fx.newton_schulz().plan(tree)


def buffer_bytes(plan):
    exchange = next(phase for phase in plan.phases if isinstance(phase, Exchange))
    return sum(map(sum, rounds_of(exchange, current_link(), {}).buffers.values()))


@pytest.mark.parametrize("ranks", [8, 64, 256, 1024])
def test_llama_3_8b_is_balanced_and_its_buffers_fit_the_workspace(ranks):
    assignments = assignments_of(plan := plan_on(0, 1, ranks))
    work, costs = np.array([*flops_by_rank(assignments).values()]), [flops(x.block) for x in assignments]
    assert len(costs) == len(MATRICES) and math.isclose(work.sum(), sum(costs))
    assert work.max() <= 1.1 * max(work.mean(), *costs)
    assert buffer_bytes(plan) <= 0.55 * 2**32


@pytest.mark.parametrize("mesh_shape", [(64, 1), (64, 8), (2, 8)], ids=str)
def test_buffers_fit_the_workspace_however_many_replicas_there_are(mesh_shape):
    assert buffer_bytes(plan_on(0, *mesh_shape)) <= 0.55 * 2**32


def test_all_ranks_together_send_at_most_four_bytes_a_parameter():
    assert 3 < sum(traffic(plan_on(rank, 1, 8)).bytes_sent for rank in range(8)) / SIZE <= 4


def test_replicas_share_everything_over_a_fast_link_nothing_over_a_slow_one_and_a_part_between_nodes():
    plan, whole = plan_on(0, 8, 8), 2 * SIZE / 8 * 7 / 8
    with fx.link_rates(between_nodes=1e12):
        assert traffic(plan).bytes_gathered == pytest.approx(whole, rel=0.05)
    with fx.link_rates(between_nodes=1e8):
        assert traffic(plan).bytes_gathered == 0
    assert 0.3 * whole < traffic(plan).bytes_gathered < 0.8 * whole


def test_link_rates_come_from_the_environment_and_bad_ones_are_refused(monkeypatch):
    plan = plan_on(0, 8, 8)
    monkeypatch.setenv("DMUON_FX_LINK", "350e9,1e8")
    assert traffic(plan).bytes_gathered == 0
    with fx.link_rates(node_size=64):
        assert traffic(plan).bytes_gathered > 0
    with pytest.raises(ValueError, match="must be positive"), fx.link_rates(within_node=0):
        pass
    monkeypatch.setenv("DMUON_FX_LINK", "fast")
    with pytest.raises(ValueError, match="DMUON_FX_LINK is 'fast'"):
        traffic(plan)
