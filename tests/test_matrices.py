"""`matrices=`: how a leaf is read."""

import pytest
import torch

import dmuon_fx as fx
import oracle
from trees import first_update


def move(x):
    return oracle.muon(1.0, fx.HALLEY, scale="spectral")(x, x)


READINGS = {
    "matrix": ("w", (6, 10), None, move),
    "experts": ("mlp.experts.up", (3, 4, 10), None, move),
    "4-D": ("w", (6, 2, 3, 3), None, lambda x: move(x.flatten(1))),
    "5-D": ("w", (6, 2, 2, 2, 2), None, lambda x: move(x.flatten(1))),
    "named convolution": ("conv1.weight", (4, 5, 3), None, lambda x: move(x.flatten(1))),
    "Flatten": ("w", (4, 5, 3), fx.Flatten(), lambda x: move(x.flatten(1))),
    "Batch": ("w", (2, 3, 9, 4), fx.Batch(), move),
    "RowBlocks": ("w", (23, 8), fx.RowBlocks(20, 3), lambda x: torch.cat([move(x[:20]), move(x[20:])])),
    "heads by rows": ("w", (12, 10), fx.Rearrange("(h d) i -> h d i", h=4), lambda x: move(x.view(4, 3, 10))),
    "heads by columns": (
        "w",
        (10, 12),
        fx.Rearrange("o (h d) -> h o d", h=4),
        lambda x: torch.cat([move(block) for block in x.chunk(4, 1)], 1),
    ),
    "interleaved rows": (
        "w",
        (8, 12),
        fx.Rearrange("(d two) i -> two d i", two=2),
        lambda x: torch.stack([move(x[0::2]), move(x[1::2])], 1),
    ),
    "transposed": ("w", (4, 10), fx.Rearrange("i o -> o i"), lambda x: move(x.T).T),
    "from a vector": ("w", (24,), fx.Rearrange("(r c) -> r c", r=3), lambda x: move(x.view(3, 8))),
}


@pytest.mark.interpreter
@pytest.mark.parametrize("name", READINGS)
def test_each_matrix_of_a_leaf_is_orthogonalized_and_scaled_by_itself(name, target):
    path, shape, reading, expect = READINGS[name]
    grad = torch.randn(shape).to(target.device)
    update = first_update(fx.muon_update(1.0, scale="spectral", matrices=reading), {path: grad})[path]
    assert oracle.error(update, expect(grad).reshape(shape)) < target.tolerance


def test_the_first_matching_glob_wins_and_other_leaves_keep_the_default():
    grads = {path: torch.randn(6, 9, dtype=torch.float64) for path in ("a.qkv", "b.qkv", "b.out")}
    matrices = {"a.*": fx.RowBlocks(1, 5), "*.qkv": fx.RowBlocks(3, 3)}
    updates = first_update(fx.muon_update(1.0, scale="spectral", matrices=matrices), grads)
    for path, sizes in {"a.qkv": [1, 5], "b.qkv": [3, 3], "b.out": [6]}.items():
        assert oracle.error(updates[path], torch.cat([move(block) for block in grads[path].split(sizes)])) < 1e-9


@pytest.mark.interpreter
def test_a_small_workspace_changes_nothing(target):
    grads = {f"experts.{i}": torch.randn(3, 8, 24).to(target.device) for i in range(3)}
    with fx.workspace_limit(1):
        updates = first_update(fx.muon_update(1.0, scale="spectral"), grads)
    assert max(oracle.error(updates[path], move(grads[path])) for path in grads) < target.tolerance


def test_channels_last_memory_is_read_in_logical_order(target):
    grad = torch.randn(6, 4, 3, 3).to(target.device, memory_format=torch.channels_last)
    tx, param = fx.muon_update(1.0, scale="spectral"), torch.zeros_like(grad)
    tx.step_(grad, tx.init(param), param)
    assert oracle.error(param.flatten(1), move(grad.flatten(1))) < target.tolerance
