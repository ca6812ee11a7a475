"""Choosing a backend, and what happens when one is missing or broken."""

import warnings
from functools import cache

import pytest
import torch

import dmuon_fx as fx
import oracle
from dmuon_fx.runtime import dispatch

CUDA = torch.device("cuda", 0)


class Fake:
    def __init__(self, name, broken):
        self.name, self.broken, self.device = name, broken, torch.device("cpu")

    def probe(self):
        if self.name in self.broken:
            raise OSError("no compiler")


@pytest.fixture
def broken(monkeypatch):
    """A machine that has everything, and the set of its backends that fail."""
    names = set()
    monkeypatch.delenv("DMUON_FX_BACKEND", raising=False)
    monkeypatch.setattr(dispatch, "_missing", lambda name, device: None)
    monkeypatch.setattr(dispatch, "_load", lambda name, device: Fake(name, names))
    for cached in ("_choose", "_fault"):
        monkeypatch.setattr(dispatch, cached, cache(getattr(dispatch, cached).__wrapped__))
    return names


def test_a_broken_backend_warns_once_and_falls_back(broken):
    broken.add("cute")
    with pytest.warns(UserWarning, match="falls back from its cute backend.*no compiler"):
        assert dispatch.kernels_for(CUDA).name == "triton"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert dispatch.kernels_for(CUDA).name == "triton"


def test_a_broken_triton_leaves_torch_operations(broken):
    broken.add("triton")
    with pytest.warns(UserWarning, match="no compiler") as warned:
        assert dispatch.kernels_for(CUDA) is None
    assert len(warned) == 1


def test_a_forced_backend_that_is_broken_raises(broken):
    broken.add("cute")
    with fx.use_backend("cute"), pytest.raises(RuntimeError, match=r"forced to 'cute'.*no compiler"):
        dispatch.kernels_for(CUDA)


def test_a_forced_backend_that_cannot_run_raises_before_writing(monkeypatch):
    params, tx = {"w": torch.ones(4, 4)}, fx.muon(0.1)
    state = tx.init(params)
    monkeypatch.setenv("DMUON_FX_BACKEND", "cute")
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        tx.step_({"w": torch.eye(4)}, state, params)
    assert params["w"].eq(1).all() and state["count"] == 0
    with fx.use_backend("torch"):
        assert fx.backend("cpu") == "torch: torch operations, on cpu"


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="no backend 'cuda'"):
        fx.use_backend("cuda")


@pytest.mark.interpreter
def test_orthogonalize_reads_values_and_not_pointers(target):
    x = torch.randn(2, 6, 9, device=target.device)
    assert oracle.error(fx.orthogonalize(torch._neg_view(x)), oracle.polar(-x, fx.HALLEY)) < target.tolerance
    assert not fx.orthogonalize(torch._efficientzerotensor(x.shape, device=x.device)).any()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        fx.orthogonalize(x)
