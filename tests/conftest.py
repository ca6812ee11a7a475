"""The `target` fixture and the markers.

A test that takes `target` runs on cpu/torch, cuda/torch, cuda/triton and cuda/cute, with that backend forced, and on
cpu/auto, which is the compiled loops.
`@pytest.mark.interpreter` adds cpu/triton, which is slow. `@pytest.mark.gpu` keeps only the CUDA targets.
"""

import os
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

import dmuon_fx as fx
from dmuon_fx.backends import cpu


class Target(NamedTuple):
    device: str
    backend: str

    @property
    def gpu_kernels(self):
        """Whether they run, on a GPU or in the interpreter."""
        return self.backend in ("triton", "cute")

    @property
    def tolerance(self):
        """The relative error allowed in the polar factor of a well-conditioned float32 matrix."""
        return 2e-2 if self.gpu_kernels else 3e-3


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    on_cpu = [] if "gpu" in marks else ["torch", "auto"] + ["triton"] * ("interpreter" in marks)
    targets = [pytest.param(Target("cpu", backend), id=f"cpu-{backend}") for backend in on_cpu]
    for backend in ("torch", "triton", "cute"):
        targets.append(pytest.param(Target("cuda", backend), id=f"cuda-{backend}", marks=pytest.mark.gpu))
    metafunc.parametrize("target", targets, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def target(request):
    device, backend = request.param
    if backend == "auto" and not cpu.is_available():
        pytest.skip("needs llvmlite and AVX2")
    if request.param.gpu_kernels:
        pytest.importorskip("triton")
    if (device, backend) == ("cpu", "triton") and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    if backend == "cute" and not (find_spec("cutlass") and torch.cuda.get_device_capability()[0] == 9):
        pytest.skip("needs an SM90 GPU and the syrk extra")
    with fx.use_backend(backend):
        yield request.param


@pytest.fixture(autouse=True, scope="session")
def interpreter_rounds_as_a_gpu_does():
    """Triton's interpreter truncates float32 to bfloat16, where a GPU rounds to nearest."""
    if torch.cuda.is_available() or not find_spec("triton"):
        return
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def to_nearest(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.bfloat16):
            return convert(values, source, target, rounding)
        return torch.tensor(values, device="cpu").bfloat16().view(torch.uint16).numpy()

    interpreter._convert_float = to_nearest


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
