"""Loops for the CPU, compiled by LLVM. The other modules here need llvmlite."""

import ctypes
import sys
from functools import cache
from importlib import metadata

import torch
from torch import Tensor

_OLDEST_LLVMLITE = (0, 45)  # Numba may have brought an older one


@cache
def is_available() -> bool:
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    if not hasattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for"):  # torch 2.8 lacks it
        return False
    versions = [package.version for package in metadata.distributions(name="llvmlite")]
    return bool(versions) and tuple(map(int, versions[0].split(".")[:2])) >= _OLDEST_LLVMLITE


def is_ordinary(x: Tensor) -> bool:
    """Whether its values are what lies in this machine's memory."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and not x.is_neg() and not x._is_zerotensor()
