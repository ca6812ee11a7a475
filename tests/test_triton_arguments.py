"""A Triton call's arguments, as the driver gets them. The kernel is compiled for an SM90 GPU that is not there."""

import os
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from dmuon_fx.kernels.calls import TritonCall, compile_side_by_side
from dmuon_fx.kernels.driver import TensorMap, size_of


@triton.jit
def _every_kind(out, absent, tiles, one, pair, wide, flag, gain, SIDE: tl.constexpr):
    tile = tiles.load([0, pair[0], one]).reshape(SIDE, SIDE)
    tl.store(out + wide, tl.sum(tl.dot(tile, tile)) * gain + pair[1], flag)


def check():
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    out, x = torch.zeros(4), torch.zeros(2, 64, 128, dtype=torch.float16)
    tiles = TensorDescriptor.from_tensor(x, [1, 64, 64])
    call = TritonCall(_every_kind, (1,), out, None, tiles, 1, (-3, 0.5), 1 << 40, True, gain=2.0, SIDE=64)
    compile_side_by_side([call, call])
    cubin, arguments = call.flattened(call.compile())
    assert cubin.name == "_every_kind" and tuple(map(size_of, arguments)) == cubin.parameter_sizes
    assert arguments[0] is out
    assert arguments[1] == TensorMap(x.data_ptr(), torch.float16, (2, 64, 128), (8192, 128, 1), (1, 64, 64), 128)
    scalars = struct.pack("=3i3qifq?f", *x.shape, *x.stride(), -3, 0.5, 1 << 40, True, 2.0)
    assert b"".join(arguments[2:]) == scalars + bytes(16)


@pytest.mark.slow
def test_every_kind_of_argument_fills_the_parameter_that_triton_declares():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    check()
