"""A state saved earlier, or by another way, resumes. Run this file to write the fixture of a new format."""

import io
from pathlib import Path

import optree
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dmuon_fx as fx
import oracle

FIXTURE = Path(__file__).parent / "fixtures/state_v1.pt"
SHAPES = {"layer.weight": (4, 6), "layer.bias": (4,), "never.weight": (3, 3)}
TX = fx.chain(fx.segment_clip(1.0), fx.muon(0.02, weight_decay=0.1, schedule=fx.JORDAN))


def values(step, shape):
    """Not from a random generator, whose stream may change with torch's version."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) + step).square().sin().view(shape)


def start():
    params = {path: values(-7, shape) for path, shape in SHAPES.items()} | {"narrow.bias": torch.ones(2).bfloat16()}
    return {"params": params, "state": TX.init(params)}


def train(run, steps, tx=TX):
    for step in steps:
        grads = {path: values(step, param.shape).to(param.dtype) for path, param in run["params"].items()}
        tx.step_(grads | {"never.weight": None}, run["state"], run["params"])
    return run


def assert_identical(actual, expected):
    assert optree.tree_all(optree.tree_map(torch.equal, actual, expected))


def test_the_committed_state_of_format_1_resumes_as_the_oracle_goes_on():
    params = train(torch.load(FIXTURE, weights_only=True), [3])["params"]
    rules = {
        "layer.weight": oracle.muon(0.02, fx.JORDAN, weight_decay=0.1),
        "layer.bias": oracle.adamw(0.02, weight_decay=0),
    }
    for path, rule in rules.items():
        expected = values(-7, SHAPES[path])
        for step in range(4):
            grad = values(step, SHAPES[path])
            segment = [grad] if grad.ndim == 2 else [grad, values(step, (2,)).bfloat16()]
            expected = expected + rule(grad * oracle.clip_coefficient(segment, 1.0), expected)
        assert oracle.error(params[path], expected) < 1e-9


def test_a_state_resumes_exactly_from_torch_save_with_weights_only():
    torch.save(train(start(), range(3)), file := io.BytesIO())
    resumed = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_identical(train(resumed, [3]), train(start(), range(4)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_state_resumes_exactly_from_a_distributed_checkpoint_in_one_process(tmp_path):
    dcp.save(train(start(), range(3)), checkpoint_id=tmp_path)
    dcp.load(resumed := start(), checkpoint_id=tmp_path)
    assert_identical(train(resumed, [3]), train(start(), range(4)))


def test_a_stateless_stage_may_join_the_chain_of_a_saved_state():
    longer = fx.chain(fx.elementwise(lambda update, state, leaf: (update * 1, state)), TX)
    assert_identical(train(train(start(), range(3)), [3], longer), train(start(), range(4)))


def test_a_state_of_a_newer_format_is_refused():
    run = start()
    run["state"]["format"] = {"v2": run["state"]["format"]["v1"]}
    with pytest.raises(ValueError, match="format v2, from a newer dmuon_fx"):
        train(run, [0])


if __name__ == "__main__":
    torch.save(train(start(), range(3)), FIXTURE)
