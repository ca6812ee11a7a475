"""GPUs that the tests do not run on: what compiles for them, and the check that their first step makes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from dmuon_fx.kernels.launch import HostCall
from dmuon_fx.kernels.syrk.triton_products import TritonKernels
from dmuon_fx.runtime.self_check import check_by_value

# The shared memory that one block may have, in KiB: from the CUDA programming guide, and AMD's CDNA3 reference.
SHARED_MEMORY = {"sm80": 163, "sm86": 99, "sm90": 227, "sm100": 227, "sm120": 99, "gfx942": 64}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits_in_shared_memory(architecture):
    script, environment = Path(__file__).with_name("compile_triton.py"), os.environ | {"TRITON_INTERPRET": "0"}
    found = json.loads(subprocess.check_output([sys.executable, script, architecture], env=environment))
    assert not found["left_out"], "add a step that launches these to compile_triton.py"
    assert not [kernel for kernel in found["kernels"] if kernel["shared"] > 1024 * SHARED_MEMORY[architecture]]
    assert max(kernel["tensor_memory"] for kernel in found["kernels"]) <= 512  # columns, on SM100
    products = [kernel for kernel in found["kernels"] if kernel["name"] == "triton_syrk"]
    assert len(products) >= 8
    assert all(kernel["tensor_cores"] and kernel["vector_loads"] for kernel in products)
    assert all(kernel["dots"] == 1 for kernel in products)  # Triton before 3.9 miscompiles a chain of three for SM100
    assert any(kernel["tma"] for kernel in products) == (architecture in ("sm90", "sm100", "sm120"))


class Skewed(TritonKernels):
    """Every product is 5% too large."""

    def product(self, product, spare=0.0):
        return super().product(replace(product, scale=1.05 * product.scale), spare)


class WithoutLowParts(TritonKernels):
    """The factorisation loses its lo parts: good enough for a random matrix, but not for a spiked one."""

    def block_factor(self, factor):
        launch = super().block_factor(factor)

        def run(arena):
            factor.low.tensor(arena).zero_()
            launch(arena).run()

        return lambda arena: HostCall(partial(run, arena))


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def test_the_check_by_value_passes_good_kernels(device):
    if device.type == "cuda":
        check_by_value(TritonKernels(device))
    else:
        check_by_value(TritonKernels(device), [(24, 256)])  # the others would take minutes in the interpreter


@pytest.mark.parametrize(("kernels", "complaint"), [(Skewed, "random"), (WithoutLowParts, "spiked")])
def test_the_check_by_value_refuses_wrong_kernels(device, kernels, complaint):
    with pytest.raises(ArithmeticError, match=complaint):
        check_by_value(kernels(device), [(24, 256)])
