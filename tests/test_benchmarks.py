"""The benchmarks run, and their peers do the work that they are timed for."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dmuon_fx as fx
import oracle
from benchmarks import peers, workloads
from benchmarks.cases import CASES, OURS
from benchmarks.contenders import elements, in_place, recipe


def run(module, *args):
    command = [sys.executable, "-m", f"benchmarks.{module}", "--device", "cpu", *map(str, args)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_a_failing_contender_leaves_the_other_results_standing(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # so that the Triton backend cannot run on the CPU
    done = run("step", "--workloads", "tiny", "--contenders", "triton", "step_", "--json", tmp_path / "step.json")
    results = json.loads((tmp_path / "step.json").read_text())["results"]
    assert done.returncode == 1
    assert "cannot run on cpu" in results["triton"]["tiny"]["error"]
    assert results["step_"]["tiny"].keys() == {"ms", "cold s", "warm s"}
    assert "| step_ |" in done.stdout


@pytest.mark.slow
def test_every_wide_case_gets_a_ratio():
    names = [name for name in CASES if name != "compiled-training"]  # compiling takes too long for a test
    done = run("wide", "--size", "tiny", "--cases", *names, "growth")
    assert done.returncode == 0, done.stderr
    rows = {
        row[1]: row
        for row in (line.replace(" |", "|").replace("| ", "|").split("|") for line in done.stdout.splitlines() if line)
    }
    assert all(float(rows[name][5]) > 0 for name in names)
    assert "failed" not in done.stdout
    assert "5000" in rows


@pytest.mark.parametrize("peer", ["fp32 loop", "bf16 loop", "torch.optim.Muon"])
def test_a_peer_takes_the_step_that_ours_does(peer):
    shapes = {"0.conv.weight": (24, 4, 3, 3), "0.up_experts": (2, 40, 16), "0.weight": (16, 48), "0.bias": (16,)}
    schedule = fx.JORDAN if peer == "torch.optim.Muon" else fx.POLAR_EXPRESS
    contenders = {OURS: lambda params: in_place(recipe(schedule=schedule), params), peer: CASES["mlp"].contenders[peer]}
    moves = []
    for contender in contenders.values():
        torch.manual_seed(0)
        params = CASES["channels_last"].make(shapes, "cpu")
        before = {name: p.detach().clone() for name, p in params.items()}
        contender(params)()
        moves.append({name: p.detach() - before[name] for name, p in params.items()})
    assert max(oracle.error(moves[1][name], moves[0][name]) for name in shapes) < 0.1


def test_both_clipping_peers_clip_as_ours_does():
    params, tx = workloads.parameters(workloads.mlp(200, 100, 50, 10), "cpu"), fx.segment_clip(1.0)
    grads = {name: p.grad for name, p in params.items()}
    expected, _ = tx.update(grads, tx.init(params))
    assert oracle.error(expected["0.weight"], grads["0.weight"]) > 0.5
    matrices, _ = peers.pure_clip(params)()
    torch.testing.assert_close(list(matrices), [expected[name] for name in peers.labelled(params, "muon")])
    peers.clip(params)()
    torch.testing.assert_close(grads, expected)


def test_the_functional_peer_takes_the_step_that_ours_does():
    params, grads = (workloads.random_tree(workloads.mlp(12, 8, 4), "cpu", torch.float64) for _ in range(2))
    tx, state = recipe(schedule=fx.POLAR_EXPRESS), peers.functional_state(params)
    expected, _ = tx.update(grads, tx.init(params), params)
    actual, _ = peers.functional_step(torch.float64, torch.tensor(peers.LR), grads, state, params)
    assert max(oracle.error(actual[name] - p, expected[name]) for name, p in params.items()) < 1e-3


def test_hand_built_shapes_have_the_published_sizes():
    assert sum(elements(workloads.resnet50())) == 25_557_032
    assert sum(elements(workloads.vit(12, 768))) == pytest.approx(86.57e6, rel=1e-3)
