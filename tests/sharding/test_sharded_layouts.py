"""Any layout gives the single-process result, with each matrix computed once."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from sharded import (
    alone,
    assert_matches,
    assert_replicas_identical,
    assert_steps_match,
    collectives,
    mesh_of,
    named,
    randn,
    recipe,
    shard,
    wire_in_16_bits,
)
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import dmuon_fx as fx
import oracle

SHAPES = {
    "five": (5, 8),
    "seven": (7, 8),
    "row": (1, 9),
    "column": (9, 1),
    "conv": (6, 3, 2, 2),
    "experts": (5, 4, 6),
    "grouped_experts": (3, 2, 4, 3),
    "qkv": (12, 5),
    "split": (12, 6),
    "shuffled": (12, 6),
}
READINGS = {
    "qkv": fx.RowBlocks(7, 3, 2),
    "split": fx.Rearrange("(h d) i -> h d i", h=3),
    "shuffled": fx.Rearrange("(d h) i -> h d i", h=3),
}
MESHES = {2: [(2,), (1, 2)], 3: [(3,)], 4: [(4,), (2, 2), (2, 1, 2)]}


def random_placements(rng, mesh, ndim):
    placements = [rng.choice([Replicate(), Shard(0), Shard(rng.randrange(ndim))]) for _ in mesh.shape]
    if mesh.shape == (2, 2) and placements[0] == placements[1] != Replicate() and rng.random() < 0.6:
        placements[0] = _StridedShard(placements[1].dim, split_factor=2)
    return placements


def scattered(whole, device, seed):
    """Each leaf on a random mesh with random placements, or plain."""
    rng, params = random.Random(seed), {}
    for path, value in whole.items():
        mesh = mesh_of(device, *rng.choice(MESHES[dist.get_world_size()]))
        params[path] = shard(value, mesh, *random_placements(rng, mesh, value.ndim)) if rng.random() < 0.9 else value
    return params


@pytest.mark.parametrize("seed", range(4))
@on_ranks(2, 3, 4, gpu=(2,))
def test_random_layouts_and_readings_give_the_single_result_under_any_workspace_limit(device, seed):
    whole = randn(SHAPES, device)
    tx = alone(fx.segment_clip(1.0), fx.muon_update(0.02, weight_decay=0.1, scale="original", matrices=READINGS))
    with fx.workspace_limit([1, 8000, 30000, 1 << 30][seed]):
        assert_steps_match(tx, whole, scattered(whole, device, seed))


@pytest.mark.parametrize("seed", range(2))
@on_ranks(2, 3, 4, gpu=(2,))
def test_a_16_bit_wire_changes_only_rounding(device, seed):
    whole = randn(SHAPES | {"large": (300, 70)}, device, torch.float32)
    tx = fx.muon_update(0.02, matrices=READINGS, schedule=fx.POLAR_EXPRESS)
    with wire_in_16_bits(), fx.workspace_limit([8000, 1 << 30][seed]):
        assert_steps_match(tx, whole, scattered(whole, device, seed), 3e-2)


@on_ranks(2, 3, gpu=(2,))
def test_a_16_bit_wire_halves_the_bytes_and_keeps_the_whole_range_of_float32(device):
    matrix, tx = oracle.with_spectrum(48, 64).to(device), fx.newton_schulz()
    lopsided = torch.cat([torch.zeros(24, 64, device=device), 1e-30 * matrix[24:]])
    stack = torch.stack([1e20 * matrix, 1e-20 * matrix]).expand(2, 2, 48, 64)
    for values in [*(scale * matrix for scale in (0, 1e-36, 1e-12, 1, 1e12, 1e38)), lopsided, stack]:
        grads = {"experts": shard(values.float(), mesh_of(device), Shard(values.ndim - 2))}
        with wire_in_16_bits(), collectives() as calls:
            updates, _ = tx.update(grads, tx.init(grads))
        assert_matches(updates, {"experts": oracle.polar(values, fx.HALLEY).float()}, 2e-2)
        assert values is stack or 0 < sum(x.bytes for x in named(calls, "all_to_all")) <= 2 * values.numel() + 32


@on_ranks(2, 4, gpu=(2,))
def test_16_bit_parameters_keep_their_dtype_and_get_float32_updates(device):
    whole = randn({"w": (24, 40), "b": (7,)}, device, torch.bfloat16)
    params = {path: shard(value, mesh_of(device), Shard(0)) for path, value in whole.items()}
    tx = recipe()
    updates, state = tx.update(params, tx.init(params), params)
    expected, expected_state = tx.update(whole, tx.init(whole), whole)
    # An update alone is a whole number of the parameter's ulps, so rounding moves it far.
    lost, expected_lost = (x["compensation"]["lost"]["w"] for x in (state, expected_state))
    assert_matches(updates["w"] + lost, expected["w"] + expected_lost, 3e-2)
    assert_matches(fx.apply_updates(params, updates), fx.apply_updates(whole, expected), 1e-2)
    assert (updates["w"] * 2).dtype == state["compensation"]["lost"]["w"].dtype == torch.float32


@on_ranks(2, 3, 4)
def test_every_kind_of_stage_gives_the_single_result(device):
    def init(params):
        return {"sum": {path: torch.zeros_like(param) for path, param in params.items()}, "peak": torch.tensor(0.0)}

    def update(updates, state, params):
        total = {path: state["sum"][path] + update * params[path] for path, update in updates.items()}
        whole = getattr(total["conv"], "full_tensor", total["conv"].clone)()
        return total | {"conv": whole}, {"sum": total, "peak": updates["seven"].max()}

    tx = alone(
        fx.matrixwise(lambda x: x - x.mean(-2, keepdim=True), matrices=READINGS),
        fx.momentum(),
        fx.normwise(lambda norms: norms.mean() / (norms + 1)),
        fx.newton_schulz(matrices=READINGS),
        fx.matrixwise(lambda x: x.cumsum(-1), matrices=READINGS),
        fx.from_functions(init, update),
        fx.partition({"on": fx.scale_by_adam(), "off": fx.freeze()}, lambda path, _: "off" if path == "five" else "on"),
        fx.scale_by_lr(0.1),
    )
    whole = randn(SHAPES, device)
    params = {path: shard(value, mesh_of(device), Shard(0)) for path, value in whole.items()}
    assert_steps_match(tx, whole, params, 1e-6)


@pytest.mark.parametrize("seed", range(2))
@on_ranks(2, 3, 4)
def test_each_matrix_is_computed_once_in_the_whole_mesh(device, seed):
    computed = torch.zeros(())

    def count(x):
        computed.add_(0 if x.is_meta else len(x))
        return x

    tx = fx.chain(fx.replicated_over(), fx.matrixwise(count, matrices=READINGS))
    grads = scattered(randn(SHAPES, device), device, seed)
    tx.update(grads, tx.init(grads))
    dist.all_reduce(computed)
    assert computed == 5 + 5 + 6 + 3 + 3 + 3


@on_ranks(2, 4, gpu=(2,))
def test_local_experts_stay_where_they_are_and_clipping_adds_no_collective(device):
    whole = randn({f"{i}.experts": (4, 6, 5) for i in range(5)}, device)
    params = {path: shard(value, mesh_of(device), Shard(0)) for path, value in whole.items()}
    found = []
    for tx in (fx.muon(0.1), alone(fx.segment_clip(1.0, segments=lambda path, _: path), fx.muon(0.1))):
        tx.step_(params, state := tx.init(params), params)  # a first step ends with a poll
        with collectives() as calls:
            tx.step_(params, state, params)
        found.append([call.name for call in calls])
    assert found[0] == found[1] and set(found[0]) == {"all_reduce"}
    assert "owners: no matrix is exchanged" in tx.explain(params)


@on_ranks(3, 4)
def test_explain_states_the_collectives_and_bytes_that_a_step_issues(device):
    params, tx = scattered(randn(SHAPES, device), device, 1), fx.muon_update(0.1, matrices=READINGS)
    params |= {f"copy{i}": shard(torch.randn(4, 6).double(), mesh_of(device), Replicate()) for i in range(5)}
    with fx.workspace_limit(6000), collectives() as calls:
        text = tx.explain(params)
        tx.update(params, tx.init(params), params)
    sent, gathered = named(calls, "all_to_all"), named(calls, "all_gather", "broadcast")
    assert len(sent) > 2 and gathered, calls
    assert f"{len(sent)} all-to-all, {len(gathered)} all-gather or broadcast" in text
    assert f"sends {sum(x.bytes for x in sent):,}, and gathers {sum(x.bytes for x in gathered):,} from" in text
    assert "seven: rank" in text and "even share" in text


@on_ranks(4)
def test_shards_meet_within_a_replica_and_only_results_go_between_replicas(device):
    mesh, whole = mesh_of(device, 2, 2), randn({f"w{i}": (16, 24) for i in range(8)}, device)
    params, tx = {path: shard(x, mesh, Replicate(), Shard(0)) for path, x in whole.items()}, fx.newton_schulz()
    with collectives() as calls:
        tx.update(params, tx.init(params))
    assert {tuple(x.ranks) for x in named(calls, "all_to_all")} == {tuple(mesh["b"].mesh.tolist())}
    assert {tuple(x.ranks) for x in named(calls, "all_gather", "broadcast")} == {tuple(mesh["a"].mesh.tolist())}
    assert sum(x.bytes for x in named(calls, "all_gather")) == sum(x.nbytes for x in whole.values()) / 4
    assert max(x.bytes for x in named(calls, "all_reduce")) < 1000


@on_ranks(4)
def test_experts_cut_by_two_mesh_dimensions_meet_only_along_the_one_that_cuts_their_rows(device):
    mesh, whole, tx = mesh_of(device, 2, 2), randn({"experts": (8, 6, 5)}, device), fx.newton_schulz()
    grads = {"experts": shard(whole["experts"], mesh, Shard(1), Shard(0))}
    with collectives() as calls:
        assert_matches(tx.update(grads, tx.init(grads))[0], tx.update(whole, tx.init(whole))[0])
    assert {tuple(x.ranks) for x in named(calls, "all_to_all")} == {tuple(mesh["a"].mesh.tolist())}


@pytest.mark.parametrize("sixteen_bits", [False, True])
@on_ranks(2, 4, gpu=(2,))
def test_a_slower_link_makes_replicas_recompute_more_and_they_stay_identical(device, sixteen_bits):
    shapes = {f"w{i}": (32, 32 if i % 2 else 96) for i in range(8)}
    whole, tx = randn(shapes, device, torch.float32 if sixteen_bits else torch.float64), fx.muon_update(0.02)
    mesh = mesh_of(device, 2, dist.get_world_size() // 2)
    params, recomputed = {path: shard(x, mesh, Replicate(), Shard(0)) for path, x in whole.items()}, {}
    for rate in np.geomspace(1e14, 1e6, 60):
        with wire_in_16_bits(), fx.link_rates(within_node=1e15, between_nodes=rate, node_size=mesh.size(1)):
            recomputed.setdefault(tx.explain(params).count("recomputed in each"), rate)
    counts = list(recomputed)
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, 8) and len(counts) > 2
    for count in (counts[len(counts) // 2], 8):
        with (
            wire_in_16_bits(),
            fx.link_rates(within_node=1e15, between_nodes=recomputed[count], node_size=mesh.size(1)),
        ):
            assert_steps_match(tx, whole, params, 3e-2 if sixteen_bits else 1e-8, steps=1)


@on_ranks(4)
def test_pipeline_stages_step_their_own_trees_without_each_other(device):
    mesh = mesh_of(device, 2, 2)["b"]
    stage = dist.get_rank() // 2
    whole = randn({f"layer{i}": (5 + stage, 8) for i in range(2 + stage)}, device)
    params = {path: shard(value, mesh, Shard(0)) for path, value in whole.items()}
    tx = recipe()
    for tree in (whole, params):
        state = tx.init(tree)
        for _ in range(1 + stage):
            tx.step_({path: value.sin() for path, value in tree.items()}, state, tree)
    assert_matches(params, whole)


@pytest.mark.parametrize("seed", range(3))
@on_ranks(5)
def test_a_mesh_of_two_dimensions_on_part_of_the_world_needs_no_group_of_its_own(device, seed):
    mesh = dist.DeviceMesh(device, [[[1, 2], [3, 4]], [[1, 3], [2, 4]], [[4, 3], [2, 1]]][seed])
    dist.new_group([0, 4])  # after it, ranks no longer agree on the name of a group that only some of them make
    if mesh.get_coordinate():
        whole, rng = randn(SHAPES, device), random.Random(seed)
        params = {path: shard(x, mesh, *random_placements(rng, mesh, x.ndim)) for path, x in whole.items()}
        params["five"] = shard(whole["five"], mesh, Shard(1), Shard(0))
        params["seven"] = shard(whole["seven"], mesh, Replicate(), Replicate())
        tx = alone(fx.segment_clip(1.0), fx.muon_update(0.02, matrices=READINGS))
        with collectives(), fx.workspace_limit([1 << 30, 8000, 1][seed]):
            tx.step_({path: x.sin() for path, x in params.items()}, tx.init(params), params)
        tx.step_({path: x.sin() for path, x in whole.items()}, tx.init(whole), whole)
        assert_matches(params, whole)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@on_ranks(8)
def test_three_mesh_dimensions_in_any_order_give_the_single_result(device, seed):
    """No process group has such a mesh's ranks in its order, so shards take a hop along each dimension."""
    mesh = dist.DeviceMesh(device, torch.arange(8).view(2, 2, 2).permute([(2, 1, 0), (1, 0, 2), (0, 2, 1)][seed]))
    whole, rng = randn(SHAPES, device, torch.float32), random.Random(seed)
    params = {path: shard(x, mesh, *random_placements(rng, mesh, x.ndim)) for path, x in whole.items()}
    params["conv"] = shard(whole["conv"], mesh, Shard(0), Shard(1), Shard(2))
    params["experts"] = shard(whole["experts"], mesh, Replicate(), Shard(1), Replicate())
    tx = alone(fx.segment_clip(1.0), fx.muon_update(0.02, matrices=READINGS))
    with wire_in_16_bits(), fx.link_rates(within_node=1e18):
        assert_steps_match(tx, whole, params, 3e-2, steps=1)


@on_ranks(2, 4, gpu=(2,))
def test_replicas_stay_identical_while_the_allocator_churns_under_collectives(device):
    def churn(x):
        for size in (576, 1152, 2304):
            torch.full((size,), torch.nan, dtype=x.dtype, device=x.device)
        return x.flip(-1)

    whole = randn({f"w{i}": (24, 24) for i in range(16)}, device)
    params = {path: shard(value, mesh_of(device), Replicate()) for path, value in whole.items()}
    tx = fx.matrixwise(churn)
    with fx.workspace_limit(8 * 4 * 576 * 8):
        updates, _ = tx.update(params, tx.init(params))
    assert_matches(updates, {path: value.flip(-1) for path, value in whole.items()}, 0)
    assert_replicas_identical(updates)
