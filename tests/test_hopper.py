"""The CuTe kernels as far as they go without a GPU: compiling, and the cache on disk."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("cutlass")

from dmuon_fx.kernels.hopper import compiled as cache
from dmuon_fx.kernels.hopper.block_factor import HopperBlockFactor
from dmuon_fx.kernels.hopper.product import HopperProduct

# Prints whether this process had to compile.
LOAD = """
from dmuon_fx.kernels.hopper import compiled as cache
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


@pytest.mark.parametrize("kernel", [HopperBlockFactor(), HopperProduct()], ids=repr)
@pytest.mark.filterwarnings("error:This static loop")
def test_each_kernel_compiles_for_sm90(kernel, tmp_path):
    cache.compile_kernel(kernel).export_to_c(str(tmp_path / "kernel.o"), "launch")
    assert type(kernel).__name__.encode() in (tmp_path / "kernel.o").read_bytes()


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
