"""The CuTe kernels as far as they go without a GPU: compiling, and the cache on disk."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("cutlass")
pytest.importorskip("triton")

import triton

from dmuon_fx.kernels.syrk.sm90 import compiled as cache
from dmuon_fx.kernels.syrk.sm90.block_factor import HopperBlockFactor
from dmuon_fx.kernels.syrk.sm90.product import HopperProduct
from dmuon_fx.kernels.syrk.sm90.sums import FORMS

# Prints whether this process had to compile.
LOAD = """
from dmuon_fx.kernels.syrk.sm90 import compiled as cache
compile_kernel, calls = cache.compile_kernel, []
cache.compile_kernel = lambda kernel: calls.append(kernel) or compile_kernel(kernel)
assert callable(cache.compiled(cache.HopperBlockFactor()))
print(len(calls))
"""


def compilations(directory, processes):
    environment = os.environ | {"DMUON_FX_CACHE": str(directory)}
    command = [sys.executable, "-c", LOAD]
    started = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(processes)]
    outputs = [process.communicate()[0] for process in started]
    assert [process.returncode for process in started] == [0] * processes
    return sum(map(int, outputs))


def machine_code(kernel, folder):
    cache.compile_kernel(kernel).export_to_c(str(folder / "kernel.o"), "launch")
    host = (folder / "kernel.o").read_bytes()
    (folder / "kernel.cubin").write_bytes(host[host.index(b"\x7fELF", 1) :])
    return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, folder / "kernel.cubin"], text=True)


@pytest.mark.filterwarnings("error:This static loop")
def test_the_block_factor_stays_in_registers(tmp_path):
    code = machine_code(HopperBlockFactor(), tmp_path)
    assert "FFMA" in code and "STL" not in code


@pytest.mark.filterwarnings("error:This static loop")
def test_the_product_keeps_every_wgmma_and_runs_them_four_at_a_time(tmp_path):
    """Small changes to its control flow have made compilers drop some, or wait for each, without a word."""
    code = machine_code(HopperProduct(), tmp_path)
    groups = sum(3 if form.split else 1 for form in FORMS)
    assert (code.count("WARPGROUP.ARRIVE"), code.count("HGMMA")) == (groups, 4 * groups)
    assert code.count("STL") < 8


def test_four_processes_share_a_cold_cache_and_mend_a_corrupt_one(tmp_path):
    assert compilations(tmp_path, 4) >= 1
    assert compilations(tmp_path, 1) == 0
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:1000])
    assert compilations(tmp_path, 4) >= 1
    assert compilations(tmp_path, 1) == 0


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()  # permissions do not stop root
    assert compilations(tmp_path / "file" / "cache", 4) == 4
