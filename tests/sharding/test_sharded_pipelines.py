"""Pipeline stages step as one process that holds them all."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from sharded import assert_matches, collectives, mesh_of, randn, recipe, shard, shard_like
from torch.distributed.tensor import Shard

import dmuon_fx as fx
from trees import clone

# The last stage has no matrix for Muon.
STAGES = [
    {"embed.weight": (9, 4), "a.qkv.weight": (12, 4), "b.weight": (4, 6)},
    {"norm.weight": (4,), "lm_head.weight": (9, 4)},
]
SHAPES = STAGES[0] | STAGES[1]


def pipeline(device):
    """The marker, and a function from a whole tree to this rank's stage."""
    mesh = mesh_of(device, 2, dist.get_world_size() // 2)

    def own(whole):
        stage = {path: whole[path] for path in STAGES[mesh.get_coordinate()[0]]}
        if mesh.size(1) == 1:
            return clone(stage)
        return {path: None if x is None else shard(x, mesh["b"], Shard(0)) for path, x in stage.items()}

    return fx.pipelined_over(mesh.get_group("a")), own


def own_part(tree, like):
    return {key: own_part(tree[key], x) for key, x in like.items()} if isinstance(like, dict) else tree


def assert_trains_as_one(device, tx, change=lambda step, grads: grads):
    (marker, own), whole = pipeline(device), randn(SHAPES, device)
    staged, single, params = fx.chain(tx, marker), fx.chain(fx.independent(), tx), own(whole)
    state, expected = staged.init(params), single.init(whole)
    for step in range(4):
        grads = change(step, randn(SHAPES, device))
        staged.step_(own(grads), state, params)
        single.step_(grads, expected, whole)
    assert_matches([params, state], [own_part(whole, params), own_part(expected, state)])
    return state


CHAINS = {
    "one norm": lambda: fx.chain(fx.segment_clip(1.0, segments="all"), fx.scale_by_lr(0.1)),
    "by label": lambda: recipe(matrices={"*.qkv.weight": fx.RowBlocks(4, 4, 4)}),
    "after muon": lambda: fx.chain(fx.muon(0.1), fx.segment_clip(0.01, segments="all")),
    "across leaves": lambda: fx.chain(fx.momentum(), fx.normwise(lambda norms: 1 / norms.mean()), fx.scale_by_lr(0.1)),
    "in one branch": lambda: fx.chain(
        fx.partition(
            {"muon": fx.chain(fx.newton_schulz(), fx.normwise(lambda x: 1 / x.sum())), "adamw": fx.momentum()},
            fx.muon_labels,
        ),
        fx.segment_clip(0.5, segments="all"),
    ),
}


@pytest.mark.parametrize("name", CHAINS)
@on_ranks(2, 4, gpu=(2,))
def test_norms_span_the_stages_whichever_gradients_are_missing(device, name):
    missing = [{}, {"b.weight": None}, {"norm.weight": None}, {}]
    assert_trains_as_one(device, CHAINS[name](), lambda step, grads: grads | missing[step])


@pytest.mark.parametrize("path", ["b.weight", "norm.weight"])
@on_ranks(2, 4, gpu=(2,))
def test_a_nan_on_one_stage_skips_the_step_on_all(device, path):
    def spoil(step, grads):
        grads[path][0] *= torch.nan if step == 1 else 1
        return grads

    state = assert_trains_as_one(device, fx.muon(0.1), spoil)
    assert (state["count"], state["skipped"]) == (3, 1)


@on_ranks(2)
def test_a_rank_may_hold_several_stages_and_stages_may_use_the_same_paths(device):
    whole = {f"stage{i}": randn({"weight": (4, 4)}, device) for i in range(4)}
    tx = fx.chain(fx.normwise(lambda norms: 1 / norms.sum()), fx.segment_clip(0.1, segments="all"))
    own = [whole[f"stage{i}"] for i in range(dist.get_rank(), 4, 2)]
    staged, single = fx.chain(fx.pipelined_over(), tx), fx.chain(fx.independent(), tx)
    expected = list(single.update(whole, single.init(whole))[0].values())
    assert_matches(staged.update(own, staged.init(own))[0], expected[dist.get_rank() :: 2])


@on_ranks(2)
def test_a_rank_that_steps_its_stages_one_by_one_is_refused_on_all(device):
    tx = fx.chain(fx.pipelined_over(dist.new_group()), fx.segment_clip(1.0))
    first, second = (randn({f"layers.{i}.weight": (4, 4)}, device) for i in range(dist.get_rank(), 4, 2))
    for stage in (first, second):
        tx.update(stage, tx.init(stage))
    with pytest.raises(ValueError, match="all of a rank's pipeline stages in one tree"):
        tx.update(first, tx.init(first))


@pytest.mark.slow
@on_ranks(8)
def test_stages_on_several_meshes_of_two_dimensions_make_no_group(device):
    dist.new_group([0, 4])
    meshes = [dist.init_device_mesh(device, (2, 2, 2), mesh_dim_names=("pp", "dp", "tp")) for _ in range(3)]
    whole, grads = randn(SHAPES, device), randn(SHAPES, device)
    paths, tx = STAGES[meshes[0].get_coordinate()[0]], fx.chain(fx.pipelined_over(meshes[0].get_group("pp")), recipe())
    params = {x: shard(whole[x], mesh["dp", "tp"], Shard(0), Shard(-1)) for x, mesh in zip(paths, meshes, strict=False)}
    with collectives():
        tx.step_({x: shard_like(grads[x], params[x]) for x in paths}, tx.init(params), params)
    recipe().step_(grads, recipe().init(whole), whole)
    assert_matches(params, own_part(whole, params))


@pytest.mark.parametrize("frozen", [["b.weight"], list(STAGES[1])], ids=["a leaf", "everything"])
@on_ranks(2, 4)
def test_one_stage_may_freeze_leaves_in_mid_run(device, frozen):
    (marker, own), whole = pipeline(device), randn(SHAPES, device)
    trees = [{path: torch.nn.Parameter(x) for path, x in tree.items()} for tree in (own(whole), whole)]
    opts = [
        fx.Optimizer(tree, fx.chain(x, recipe())) for tree, x in zip(trees, (marker, fx.independent()), strict=True)
    ]
    for step in range(4):
        grads = randn(SHAPES, device)
        for tree, opt in zip(trees, opts, strict=True):
            for path, param in tree.items():
                param.requires_grad_(path not in frozen or step % 2 == 0)
                param.grad = shard_like(grads[path], param) if param.requires_grad else None
            opt.step()
    assert_matches(trees[0], own_part(trees[1], trees[0]))


@on_ranks(2, 4)
def test_a_pattern_that_matches_on_no_stage_and_bad_input_on_one_rank_are_refused_on_all(device):
    (marker, own), whole = pipeline(device), randn(SHAPES, device)
    params, tx = own(whole), fx.chain(marker, recipe(matrices={"*.typo": fx.Flatten()}))
    with pytest.raises(ValueError, match=r"on no pipeline stage.*\*\.typo"):
        tx.step_(own(whole), tx.init(params), params)
    tx, grads = fx.chain(marker, recipe()), own(whole)
    with pytest.raises(TypeError, match=r"'b\.weight' is a str"):
        tx.step_(grads | {"b.weight": "text"} if dist.get_rank() == 0 else grads, tx.init(params), params)
    assert_matches(params, own_part(whole, params), 0)


@on_ranks(2, 4)
def test_init_asks_what_the_other_ranks_hold_if_the_chain_clips_or_skips(device):
    (marker, own), whole = pipeline(device), randn(SHAPES, device)
    params = own(whole)
    for tx in (fx.segment_clip(1.0), fx.muon(0.1), fx.skip_nonfinite()):
        with pytest.raises(ValueError, match=r"(?s)pipelined_over.*replicated_over.*independent"):
            tx.init(params)
        with collectives() as calls:
            for answer in (marker, fx.independent()):
                fx.chain(answer, tx).init(params)
                fx.chain(answer, tx).explain(params)
            fx.chain(fx.replicated_over(), tx).init(whole)
            tx.init({path: shard(x, mesh_of(device), Shard(0)) for path, x in whole.items()})
        assert not calls
    fx.adamw_update(0.1).init(params)
    with pytest.raises(ValueError, match="same ranks"):
        fx.chain(fx.pipelined_over(), fx.replicated_over(), fx.muon(0.1)).init(whole)
