"""Compiles a step's Triton kernels for a GPU that is not there, and prints one JSON line about each.

Run as `python tests/compile_triton.py 80`, without TRITON_INTERPRET.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import dmuon_fx as fx
from dmuon_fx.kernels.syrk.triton_products import TritonKernels
from dmuon_fx.runtime import dispatch


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **keywords):
        kernel = run(self, *args, warmup=True, **keywords)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    kernels = TritonKernels(torch.device("cpu"), f"sm{capability}")
    dispatch.kernels_for = lambda device: kernels

    shapes = {
        "wide": (512, 4096),
        "tall": (4096, 512),
        "small": (20, 33),
        "long": (64, 8192),
        "embed": (64, 8),
        "bias": (7,),
    }
    params = {name: torch.zeros(shape) for name, shape in shapes.items()}
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(1e-3, weight_decay=0.1))
    tx.step_(params, tx.init(params), params)
    for kernel in compiled.values():
        ptx = kernel.asm["ptx"]
        facts = {"name": kernel.name, "shared": kernel.metadata.shared, "tensor_cores": "mma" in ptx}
        print(json.dumps(facts | {"vector_loads": "ld.global.v4" in ptx or "cp.async" in ptx}))
    return list(compiled.values())


if __name__ == "__main__":
    main(int(sys.argv[1]))
