"""Compiles kernels for this processor, and runs them on torch's own threads."""

import ctypes
from collections.abc import Callable, Hashable
from functools import cache

import numpy as np
import torch
from llvmlite import binding as llvm

from .code import Code

# `at::parallel_for`, from torch's stable C interface. Inside a parallel region it stays on its thread.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 5
PARALLEL_FOR = ctypes.cast(_parallel_for, ctypes.c_void_p).value or 0

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
FEATURES = llvm.get_host_cpu_features()

_engines: list[llvm.ExecutionEngine] = []  # they own the machine code


@cache
def compiled(write: Callable[..., None], *options: Hashable) -> int:
    """The address of the kernel that `write(code, *options)` describes."""
    code = Code()
    write(code, *options)
    code.builder.ret_void()
    machine = llvm.Target.from_default_triple().create_target_machine(features=FEATURES.flatten(), jit=True)
    module = llvm.parse_assembly(str(code.module), llvm.create_context())
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    _engines.append(engine := llvm.create_mcjit_compiler(module, machine))
    engine.finalize_object()
    return engine.get_function_address("kernel")


def launch(kernel: int, items: int, grain: int, *arguments: int) -> None:
    """Shares the items out among the threads, if there are more than `grain`."""
    record = (ctypes.c_int64 * len(arguments))(*arguments)
    if _parallel_for(0, items, grain, kernel, ctypes.addressof(record)):
        raise RuntimeError("torch could not start a parallel loop.")


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]
