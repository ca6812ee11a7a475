"""The CuTe kernels as far as they go without a GPU: their machine code, their parameters, and the cache on disk."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

if not (find_spec("cutlass") and find_spec("triton")):
    pytest.skip("needs the syrk extra", allow_module_level=True)

import triton

import dmuon_fx as fx
from dmuon_fx.kernels.driver import size_of
from dmuon_fx.kernels.syrk.product import BlockFactor, Product
from dmuon_fx.kernels.syrk.sm90.cubins import Source, load_or_compile
from dmuon_fx.kernels.syrk.sm90.interface import FORMS
from dmuon_fx.kernels.syrk.sm90.kernels import BLOCK_FACTOR, SYRK, HopperKernels
from dmuon_fx.kernels.syrk.tiled_polar import TiledPolar

pytestmark = pytest.mark.slow


def machine_code(source, folder):
    (folder / "kernel.cubin").write_bytes(load_or_compile(source)[1])
    return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, folder / "kernel.cubin"], text=True)


def test_the_block_factor_stays_in_registers(tmp_path):
    code = machine_code(BLOCK_FACTOR, tmp_path)
    assert "FFMA" in code and "STL" not in code


def test_the_product_keeps_every_wgmma_and_runs_them_four_at_a_time(tmp_path):
    """Small changes to its control flow have made compilers drop some, or wait for each, without a word."""
    code = machine_code(SYRK, tmp_path)
    groups = sum(3 if form.split else 1 for form in FORMS)
    assert (code.count("WARPGROUP.ARRIVE"), code.count("HGMMA")) == (groups, 4 * groups)
    assert code.count("STL") < 8


def test_calls_fill_the_parameters_that_the_kernels_declare_without_importing_the_dsl(monkeypatch):
    monkeypatch.setitem(sys.modules, "cutlass", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    kernels, arena = HopperKernels(torch.device("cpu")), torch.empty(1 << 20, dtype=torch.uint8)
    steps = TiledPolar([(1, 256, 256, False)], fx.HALLEY).steps
    for kind, make in ((Product, kernels.product), (BlockFactor, kernels.block_factor)):
        call = make(next(step for step in steps if isinstance(step, kind)))(arena)
        assert tuple(map(size_of, call.arguments)) == call.compile().parameter_sizes


def test_ranks_share_a_cold_cache_and_mend_a_corrupt_one(tmp_path, monkeypatch):
    def start_two():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(load_or_compile, [BLOCK_FACTOR] * 2))

    def start_without_a_compiler():
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", "false")
            return load_or_compile(BLOCK_FACTOR)

    monkeypatch.setenv("DMUON_FX_CACHE", str(tmp_path))
    compiled = start_two()
    assert start_without_a_compiler() in compiled
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(RuntimeError, match="could not compile"):
        start_without_a_compiler()
    compiled = start_two()
    assert start_without_a_compiler() in compiled


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permissions do not stop root
    monkeypatch.setenv("DMUON_FX_CACHE", str(tmp_path / "file" / "cache"))
    assert load_or_compile(BLOCK_FACTOR)[1].startswith(b"\x7fELF")


def test_a_failed_compile_says_why():
    with pytest.raises(RuntimeError, match=r"(?s)could not compile Absent.*has no attribute"):
        load_or_compile(Source("block_factor", "Absent"))
