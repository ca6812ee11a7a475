"""A sharded state goes into a checkpoint as it is, and comes back on another world size or layout."""

import io
import os
import subprocess
import sys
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


def test_the_fsdp2_example_resumes_on_another_world_size(tmp_path):
    def torchrun(ranks, *arguments):
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        example = [Path(__file__).parents[2] / "examples/train_fsdp2.py", "--device=cpu", "--width=32", "--steps=12"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
        done = subprocess.run([*launcher, *loopback, *example, *arguments], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return {int(line.split()[1]): float(line.split()[-1]) for line in done.stdout.splitlines() if b"loss" in line}

    unbroken = torchrun(2, f"--checkpoints={tmp_path}", "--save-every=8", "--log-every=1")
    resumed = torchrun(1, f"--checkpoints={tmp_path}", "--save-every=8", "--log-every=1")
    assert unbroken[12] < unbroken[1] - 0.5
    assert resumed == pytest.approx({step: unbroken[step] for step in range(9, 13)}, abs=5e-3)
