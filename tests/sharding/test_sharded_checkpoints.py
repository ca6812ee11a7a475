"""A sharded state goes into a checkpoint as it is, and comes back on another world size or layout."""

import io
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import LOOPBACK, on_ranks, run_on_ranks
from sharded import assert_matches, mesh_of, randn, recipe, shard, shard_like
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

SHAPES = {"layer.weight": (7, 8), "layer.bias": (7,), "thin.weight": (2, 9), "never.weight": (4, 4)}
LAYOUTS = {
    "rows": lambda x: shard(x, mesh_of("cpu"), Shard(0)),
    "columns": lambda x: shard(x, mesh_of("cpu"), Shard(x.ndim - 1)),
    "hsdp": lambda x: shard(x, mesh_of("cpu", 2, 2), Replicate(), Shard(0)),
    "strided": lambda x: shard(x, mesh_of("cpu", 2, 2), _StridedShard(0, split_factor=2), Shard(0)),
    "plain": torch.clone,
}


def start(layout):
    params = {path: LAYOUTS[layout](value) for path, value in seeded(99).items()}
    return {"params": params, "state": recipe().init(params)}


def seeded(seed):
    torch.manual_seed(seed)
    return randn(SHAPES, "cpu")


def train(run, steps):
    for step in steps:
        grads = {path: shard_like(grad, run["params"][path]) for path, grad in seeded(step).items()}
        recipe().step_(grads | {"never.weight": None}, run["state"], run["params"])
    return run


def save(folder, layout):
    dcp.save(train(start(layout), range(3)), checkpoint_id=folder)


def resume(folder, layout):
    run = start(layout)
    dcp.load(run, checkpoint_id=folder)
    assert_matches(train(run, [3]), train(start("plain"), range(4)))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "layout"), [(2, "rows"), (4, "strided")])
def test_a_checkpoint_resumes_on_any_world_size_and_layout(tmp_path, size, layout):
    run_on_ranks(size, save, folder=tmp_path, layout=layout)
    for other in [(1, "plain"), (3, "columns"), (4, "rows"), (4, "hsdp"), (4, "strided")]:
        run_on_ranks(other[0], resume, folder=tmp_path, layout=other[1])


@pytest.mark.parametrize("layout", ["rows", "strided"])
@on_ranks(4)
def test_each_ranks_state_survives_torch_save_with_weights_only(device, layout):
    run, file = train(start(layout), range(3)), io.BytesIO()
    torch.save(run["state"], file)
    with torch.serialization.safe_globals([_StridedShard] * (torch.__version__ < "2.13")):  # torch's own omission
        run["state"] = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_matches(train(run, [3]), train(start("plain"), range(4)))


def torchrun(example, ranks, *arguments):
    """By step, the figures on the example's lines of the form `step 3 loss 2.5`."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *loopback, Path(__file__).parents[2] / "examples" / example, "--device=cpu", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines() if line.startswith("step ")]
    return {int(words[1]): dict(zip(words[2::2], map(float, words[3::2]), strict=True)) for words in lines}


@pytest.mark.slow
def test_the_fsdp2_example_resumes_on_another_world_size(tmp_path):
    flags = ["--width=32", "--steps=12", f"--checkpoints={tmp_path}", "--save-every=8", "--log-every=1"]
    unbroken, resumed = (torchrun("train_fsdp2.py", ranks, *flags) for ranks in (2, 1))
    assert unbroken[12]["loss"] < unbroken[1]["loss"] - 0.5
    assert resumed == {step: pytest.approx(unbroken[step], abs=5e-3) for step in range(9, 13)}


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torchtitan"), reason="needs torchtitan")
@pytest.mark.parametrize(
    ("model", "first", "second"),
    [("moe", (4, "--pp=2", "--ep=2"), (2,)), ("llama3", (2,), (2, "--pp=2", "--schedule=Interleaved1F1B"))],
)
def test_the_torchtitan_example_resumes_on_another_split(tmp_path, model, first, second):
    (tmp_path / "text").write_text("a short text repeats. " * 100)
    flags = [tmp_path / "text", f"--model={model}", "--context=16", "--steps=6", "--save-every=4"]
    flags += ["--batch=8", f"--checkpoints={tmp_path}"]
    unbroken, resumed = (torchrun("train_torchtitan.py", *split, *flags) for split in (first, second))
    assert unbroken[6]["loss"] < unbroken[1]["loss"] - 0.2 and unbroken[5]["norm"] > 1
    assert resumed == {step: pytest.approx(unbroken[step], rel=1e-3) for step in (5, 6)}
