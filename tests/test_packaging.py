"""The package as a user gets it: installed outside the checkout, and checked by `python -m dmuon_fx`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dmuon_fx as fx
from dmuon_fx import __main__ as install_check
from dmuon_fx.runtime import dispatch

ROOT = Path(__file__).parents[1]

TRAIN = """
import torch, dmuon_fx as fx
model = torch.nn.Linear(8, 8)
opt = fx.Optimizer(model.named_parameters(), fx.muon(0.01))
loss = lambda: model(torch.eye(8)).square().sum()
before = loss()
before.backward()
opt.step()
assert loss() < before
print(fx.__file__)
"""


def run(*command, cwd, **env):
    result = subprocess.run(command, cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_outside_the_checkout_is_complete_and_trains(tmp_path, form):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "dmuon_fx", source / "dmuon_fx", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = [path.relative_to(source) for path in (source / "dmuon_fx").rglob("*")]
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-index", "--no-build-isolation")
    if form == "wheel":
        run(*pip, "wheel", *offline, source, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*-py3-none-any.whl")
    else:
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
        for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement, cwd=tmp_path)

    assert Path("dmuon_fx/py.typed") in files
    assert [path for path in files if not (site / path).exists()] == []
    assert list(site.glob("*.dist-info/licenses/LICENSE"))
    assert run(sys.executable, "-c", TRAIN, cwd=tmp_path, PYTHONPATH=str(site)).startswith(str(site))


@pytest.fixture
def no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["dmuon_fx"])


def test_the_install_check_reports_versions_backends_and_a_good_step(no_arguments, capsys):
    assert install_check.main() == 0
    report = capsys.readouterr().out
    assert all(text in report for text in ("torch 2.", "device: ", fx.backend(), "step: ok"))


def test_the_install_check_fails_with_advice_on_a_wrong_result(no_arguments, capsys, monkeypatch):
    step_ = fx.Transform.step_

    def faulty(tx, grads, state, params):
        step_(tx, grads, state, params)
        if params["odd"].element_size() == 4:
            params["odd"].detach()[-1] = 0

    monkeypatch.setattr(fx.Transform, "step_", faulty)
    assert install_check.main() == 1
    assert "step: FAILED: leaf 'odd'" in (errors := capsys.readouterr().err)
    assert "DMUON_FX_BACKEND=torch" in errors


def test_the_install_check_fails_on_a_backend_that_cannot_run(no_arguments, capsys, monkeypatch):
    monkeypatch.setenv("DMUON_FX_BACKEND", "tpu")
    assert install_check.main() == 1
    assert "there is no backend 'tpu'" in capsys.readouterr().err


def test_the_install_check_fails_where_training_would_fall_back(no_arguments, capsys, monkeypatch):
    monkeypatch.setattr(dispatch, "_missing", lambda name, device: None)
    monkeypatch.setattr(dispatch, "_fault", lambda name, device: "no compiler")
    monkeypatch.setattr(
        dispatch, "kernels_for", lambda device: dispatch._choose.__wrapped__("auto", torch.device("cuda"))
    )
    assert install_check.main() == 1
    assert "no compiler" in capsys.readouterr().err


@pytest.mark.slow
def test_under_torchrun_the_install_check_takes_sharded_steps():
    torchrun = ("torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    report = run(sys.executable, "-m", *torchrun, "--local-addr=127.0.0.1", "-m", "dmuon_fx", cwd=ROOT)
    assert report.count("sharded steps: ok") == report.count("FSDP2: ok") == report.count("DDP: ok") == 1
    assert report.count("replicas are identical") == 3
