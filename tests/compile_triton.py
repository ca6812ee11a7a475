"""Compiles the Triton kernels of several steps for a GPU that is not there, and prints what it found as JSON.

Run as `python tests/compile_triton.py sm80` or with `gfx942`, and without TRITON_INTERPRET. The steps run on CPU
tensors, and each launch stops once its kernel is compiled.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
import triton
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.backends.compiler import GPUTarget

import dmuon_fx as fx
from dmuon_fx.devices import nvidia_capability
from dmuon_fx.kernels.syrk.triton_products import TritonKernels
from dmuon_fx.runtime import dispatch
from dmuon_fx.sharding import rounds
from every_operation import every_operation

# Whole tiles, wide and tall; both sizes of small tile; split-K; and the leaves that take AdamW.
SHAPES = {"wide": (1024, 2048), "tall": (2048, 1024), "small": (20, 33), "long": (8192, 64)}
SHAPES |= {"embed": (64, 8), "bias": (7,)}


def plain_steps():
    params = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    step(fx.chain(fx.segment_clip(1.0), fx.muon(1e-3, weight_decay=0.1)), params)
    step(fx.chain(fx.newton_schulz(), fx.normalize_rows()), {"wide": params["wide"].bfloat16()})
    step(fx.elementwise(every_operation), {"bias": params["bias"]})
    fx.apply_updates(params, params)


def sharded_step():
    """As rank 0 of 2, with collectives that move nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    rounds.wire_is_16_bits = lambda device: True
    params = {f"w{i}": DTensor.from_local(torch.zeros(1024, 1024), mesh, [Shard(i % 2)]) for i in range(4)}
    step(fx.muon(1e-3), params)
    dist.destroy_process_group()


def step(tx, params):
    tx.step_({name: torch.ones_like(p) for name, p in params.items()}, tx.init(params), params)


def compile_for(architecture):
    """Returns each compiled kernel, with the function that it came from."""
    capability = nvidia_capability(architecture)
    target = GPUTarget("cuda", capability, 32) if capability else GPUTarget("hip", architecture, 64)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **keywords):
        kernel = run(self, *args, warmup=True, **keywords)
        compiled[kernel.hash] = (kernel, self)

    triton.JITFunction.run = compile_only
    kernels = TritonKernels(torch.device("cpu"), architecture)
    dispatch._choose = lambda wanted, device: kernels
    plain_steps()
    sharded_step()
    return list(compiled.values())


def facts(kernel):
    code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", 0) or 0,
        "tensor_cores": bool(re.search(r"mma|v_mfma", code)),
        "vector_loads": bool(re.search(r"ld\.global\.v4|cp\.async|load_dwordx4", code)),
        "tma": "cp.async.bulk.tensor" in code,
        "dots": kernel.asm["ttir"].count("tt.dot "),
    }


def left_out(functions):
    """The package's kernels, and the parts of its generated ones, that none of these functions is or calls."""
    modules = [module for name, module in sys.modules.items() if name.startswith("dmuon_fx.")]
    defined = {x.__name__: x for module in modules for x in vars(module).values() if isinstance(x, triton.JITFunction)}
    reached, functions = set(), list(functions)
    for function in functions:
        called = set(re.findall(r"(\w+)\(", function.src)) & defined.keys() - reached
        reached |= called
        functions += [defined[name] for name in called]
    return sorted(name for name, function in defined.items() if name not in reached and "program_id" in function.src)


if __name__ == "__main__":
    kernels, functions = zip(*compile_for(sys.argv[1]), strict=True)
    print(json.dumps({"kernels": list(map(facts, kernels)), "left_out": left_out(functions)}))
