"""Compiles each kernel once for a machine: object files are kept on disk."""

import hashlib
import os
import platform
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cutlass import Float16, Float32, Int32, cute
from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_stream

from ..product import MOST_ADDENDS
from .block_factor import HopperBlockFactor
from .options import FIRST_ADDEND, Options
from .patches import FIELDS
from .product import HopperProduct

_SYMBOL = "launch"


def cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("DMUON_FX_CACHE") or Path(home) / "dmuon_fx")


@cache
def compiled(kernel: HopperProduct | HopperBlockFactor) -> Callable[..., None]:
    """Each file is named by its own digest and moved into place whole, so ranks need no lock and damage shows."""
    prefix = _digest(_toolchain() + repr(kernel).encode())
    for path in cache_directory().glob(f"{prefix}-*.o"):
        with suppress(OSError):
            if path.stem == f"{prefix}-{_digest(path.read_bytes())}":
                return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]
    function = compile_kernel(kernel)
    with suppress(OSError):  # a read-only cache costs only time
        cache_directory().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_directory()) as scratch:
            draft = Path(scratch) / "kernel.o"
            function.export_to_c(str(draft), _SYMBOL)
            draft.replace(cache_directory() / f"{prefix}-{_digest(draft.read_bytes())}.o")
    return function


def compile_kernel(kernel: HopperProduct | HopperBlockFactor) -> Any:
    """Needs no GPU."""
    if isinstance(kernel, HopperBlockFactor):
        arguments: tuple[Any, ...] = (*_planes(4), Int32(0), Float32(0))
    else:
        work = make_fake_compact_tensor(Int32, (cute.sym_int(), cute.sym_int(), FIELDS), stride_order=(2, 1, 0))
        factors = make_fake_compact_tensor(Float32, (cute.sym_int(),), assumed_align=4)
        options = Options(*(kind(0) for kind in Options.__annotations__.values()))
        arguments = (_planes(FIRST_ADDEND + MOST_ADDENDS), work, factors, options)
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return cute.compile(kernel, *arguments, stream, options="--enable-tvm-ffi --gpu-arch sm_90a")


def _planes(count: int) -> tuple[Any, ...]:
    def plane() -> Any:
        shape = (cute.sym_int(), cute.sym_int(divisibility=128), cute.sym_int(divisibility=128))
        strides = (cute.sym_int64(divisibility=128), cute.sym_int(divisibility=128), 1)
        return cute.runtime.make_fake_tensor(Float16, shape, strides, assumed_align=128)

    return tuple(plane() for _ in range(count))


@cache
def _toolchain() -> bytes:
    here = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in [*sorted(here.glob("*.py")), here.parent / "product.py"])
    return sources + f"{version('nvidia-cutlass-dsl')} {version('apache-tvm-ffi')} {platform.machine()}".encode()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
