"""NorMuon and QK-clip give the single-process result on any layout, for one reduction each."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, run_on_ranks
from sharded import (
    assert_matches,
    assert_steps_match,
    collectives,
    mesh_of,
    randn,
    recipe,
    shard,
    shard_like,
)
from test_sharded_checkpoints import LAYOUTS, seeded
from test_sharded_layouts import READINGS, SHAPES, scattered
from torch.distributed.tensor import Shard

import dmuon_fx as fx

ATTENTION = {"attn.q_proj.weight": (6, 5), "attn.k_proj.weight": (6, 5), "attn.q_proj.bias": (6,)}
LOGITS = torch.tensor([400.0, 50.0, 125.0])


def both(logits=LOGITS, **options):
    return fx.chain(recipe(normuon_beta=0.9, **options), fx.qk_clip({"attn": logits}, head_dim=2))


def in_muon(path, leaf):
    return "muon" if leaf.ndim > 1 else "adamw"


@pytest.mark.parametrize("seed", range(4))
@on_ranks(2, 3, 4, gpu=(2,))
def test_random_layouts_give_the_single_result(device, seed):
    whole = randn(SHAPES | ATTENTION | {"folded": (4, 12)}, device)
    tx = both(labels=in_muon, matrices=READINGS | {"folded": fx.Rearrange("o (h i) -> (o h) i", h=3)})
    assert_steps_match(tx, whole, scattered(whole, device, seed))


@on_ranks(3)
def test_the_largest_logit_on_any_rank_counts_and_each_stage_adds_one_reduction(device):
    whole = randn(ATTENTION | {str(i): (4 + i, 5) for i in range(5)}, device)
    params = {path: shard(value, mesh_of(device), Shard(0)) for path, value in whole.items()}
    tx = both(LOGITS * (torch.arange(3) == dist.get_rank()))
    assert_steps_match(tx, whole, params, single=both())
    counts = []
    for chain in (recipe(), tx):
        chain.update(params, state := chain.init(params), params)  # a first step ends with a poll
        with collectives() as calls:
            chain.update(params, state, params)
        counts.append(len(calls))
    assert counts[1] == counts[0] + 2


@on_ranks(2)
def test_plain_replicas_share_the_work_and_a_ranks_own_tensors_keep_their_own_rows(device):
    whole = randn(ATTENTION, device)
    assert_steps_match(fx.chain(fx.replicated_over(), both()), whole, whole, single=both())
    own = {"own": randn({"a": (6, 4), "b": (6, 4)}, device)["ab"[dist.get_rank()]]}
    grads, tx = own | {"w": shard(whole["attn.q_proj.weight"], mesh_of(device), Shard(1))}, fx.normalize_rows()
    assert_matches(tx.update(grads, tx.init(grads))[0]["own"], tx.update(own, tx.init(own))[0]["own"])


@on_ranks(2)
def test_a_gradient_missing_on_some_ranks_is_zero_there_and_missing_on_all_keeps_the_state(device):
    whole, tx = randn({"w": (8, 4), "unused": (8, 4)}, device), recipe(normuon_beta=0.9)
    params = {path: shard(value, mesh_of(device), Shard(0)) for path, value in whole.items()}
    state, expected = tx.init(params), tx.init(whole)
    first, grad = randn({"w": (8, 4), "unused": (8, 4)}, device), torch.randn_like(whole["w"])
    tx.step_({path: shard_like(value, params[path]) for path, value in first.items()}, state, params)
    tx.step_(first, expected, whole)
    grad[4:] = 0
    sharded = shard_like(grad, params["w"])
    tx.step_({"w": None if dist.get_rank() else sharded, "unused": None}, state, params)
    tx.step_({"w": grad, "unused": None}, expected, whole)
    assert_matches([params, state], [whole, expected])


def trained(layout, steps, folder=None):
    params, tx = {path: LAYOUTS[layout](value) for path, value in seeded(99).items()}, recipe(normuon_beta=0.9)
    run = {"params": params, "state": tx.init(params)}
    if folder:
        dcp.load(run, checkpoint_id=folder)
    for step in steps:
        tx.step_({path: shard_like(grad, params[path]) for path, grad in seeded(step).items()}, run["state"], params)
    return run


def save(folder):
    dcp.save(trained("strided", range(2)), checkpoint_id=folder)


def resume(folder):
    assert_matches(trained("columns", [2], folder), trained("plain", range(3)))


def test_the_rows_state_resumes_on_another_world_size_and_layout(tmp_path):
    run_on_ranks(4, save, folder=tmp_path)
    run_on_ranks(3, resume, folder=tmp_path)
