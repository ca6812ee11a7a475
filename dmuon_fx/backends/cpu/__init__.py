"""Loops for the CPU, compiled by LLVM. The other modules here need llvmlite."""

import sys
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor


@cache
def is_available() -> bool:
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return sys.platform == "linux" and has_avx2 and find_spec("llvmlite") is not None


def is_ordinary(x: Tensor) -> bool:
    """Whether its values are what lies in this machine's memory."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and not x.is_neg() and not x._is_zerotensor()
