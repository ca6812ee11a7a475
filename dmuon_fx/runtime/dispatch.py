"""Chooses how a step runs: a fixed order of preference, and the first backend that works on the device."""

import os
import warnings
from functools import cache, partial
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch._C._functorch import is_batchedtensor

from ..backends import cpu
from ..backends.several import SeveralDevices
from ..backends.step import Backend, Step
from ..backends.torch.backend import TorchBackend
from ..cache import LruCache
from ..devices import architecture_of, has_tensor_cores
from ..modes import in_plain_torch, vmap_size
from ..settings import current_backend

if TYPE_CHECKING:
    from ..backends.cpu.backend import CpuBackend
    from ..backends.gpu.backend import GpuBackend
    from ..kernels.syrk.product import Kernels

_FASTEST_FIRST = ("cute", "triton")
_TESTED = ("sm90", "cpu")  # the tests have run on these; the CPU is Triton's interpreter


def backend_for(step: Step, programs: LruCache[Any]) -> Backend:
    if step.differentiated or not step.plan.active:
        return TorchBackend(step)
    if step.plan.on_one_device:
        return _backend_on(step, programs, step.plan.device)
    return SeveralDevices(step, partial(_backend_on, step, programs), programs) if step.plain else TorchBackend(step)


def _backend_on(step: Step, programs: LruCache[Any], device: torch.device) -> Backend:
    kernels = kernels_for(device)
    if not ((kernels or uses_llvm(device)) and (step.plain or _is_batched(step))):
        return TorchBackend(step, has_kernels=kernels is not None)
    if kernels is None:
        return _cpu_backend()(step, programs)
    if step.plain:
        return _gpu_backend()(step, kernels, programs)
    from ..backends.gpu.vmap import GpuVmapBackend, suits_vmap

    return GpuVmapBackend(step, kernels, programs) if suits_vmap(step) else TorchBackend(step)


def _is_batched(step: Step) -> bool:
    """Whether vmap batches a gradient or the state. If not, torch operations do most of the work only once."""
    tensors = (x for x in chain(step.updates, step.state) if x is not None)
    return not step.in_place and vmap_size() > 0 and any(map(is_batchedtensor, tensors))


def uses_llvm(device: torch.device) -> bool:
    """Whether work on `device` goes to the CPU's compiled loops."""
    return device.type == "cpu" and current_backend() == "auto" and cpu.is_available()


@cache
def _gpu_backend() -> "type[GpuBackend]":
    """It needs Triton, and an import statement would take microseconds on every step."""
    from ..backends.gpu.backend import GpuBackend

    return GpuBackend


@cache
def _cpu_backend() -> "type[CpuBackend]":
    from ..backends.cpu.backend import CpuBackend

    return CpuBackend


def kernels_for(device: torch.device) -> "Kernels | None":
    """None means torch operations."""
    return _choose(current_backend(), device)


def backend(device: torch.device | str | None = None) -> str:
    """Which kernels will run on `device` (by default the current GPU, if there is one), as one line."""
    device = _resolved(device)
    kernels = kernels_for(device)
    parts = {
        "cute": "products in CuTe DSL, other passes in Triton",
        "triton": "products and other passes in Triton",
        "llvm": "products and other passes as compiled loops",
        "torch": "torch operations",
    }
    name = kernels.name if kernels else "llvm" if uses_llvm(device) else "torch"
    return f"{name}: {parts[name]}, on {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}"


def backend_report(device: torch.device | str | None = None) -> list[str]:
    """`backend()`, then why each faster backend is not used."""
    device = _resolved(device)
    kernels = kernels_for(device)
    faster = _FASTEST_FIRST[: _FASTEST_FIRST.index(kernels.name)] if kernels else _FASTEST_FIRST
    forced = f"the backend is forced to {current_backend()}"
    return [backend(device), *(f"not {x}: {_missing(x, device) or _fault(x, device) or forced}" for x in faster)]


def _resolved(device: torch.device | str | None) -> torch.device:
    return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device


@cache
def _choose(wanted: str, device: torch.device) -> "Kernels | None":
    if wanted == "torch" or (wanted == "auto" and device.type != "cuda"):
        return None
    if wanted != "auto":
        if problem := _missing(wanted, device) or _fault(wanted, device):
            raise RuntimeError(f"the backend is forced to {wanted!r}, which cannot run on {device}: {problem}.")
        return _load(wanted, device)
    present = [name for name in _FASTEST_FIRST if not _missing(name, device)]
    chosen = next((name for name in present if not _fault(name, device)), None)
    if present and chosen != present[0]:
        fault = _fault(present[0], device)
        warnings.warn(
            f"dmuon_fx falls back from its {present[0]} backend: {fault}. Run `python -m dmuon_fx`.", stacklevel=2
        )
    return _load(chosen, device) if chosen else None


def _missing(name: str, device: torch.device) -> str | None:
    """What the backend needs and this machine lacks."""
    architecture = architecture_of(device)
    interpreted = architecture == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if name == "cute" and architecture != "sm90":
        return "it needs an NVIDIA GPU with SM90 (H100, H200)"
    if not (interpreted or has_tensor_cores(architecture)):
        return "it needs an NVIDIA GPU with SM80 or newer, or an AMD gfx942 or gfx950"
    if not find_spec("triton"):
        return "Triton is not installed; it comes with CUDA and ROCm builds of torch"
    if name == "cute" and not find_spec("cutlass"):
        return "CuTe DSL is not installed; install dmuon-fx with its [syrk] extra"
    return None


@cache
def _fault(name: str, device: torch.device) -> str | None:
    """Tries the kernels, so that a broken toolchain or a wrong result shows before a step has written anything."""
    try:
        kernels = in_plain_torch(lambda: _load(name, device))  # first, as CuTe compiles in the background from here on
        if name == "cute" and (fault := _fault("triton", device)):
            return fault
        in_plain_torch(lambda: _try(kernels))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it is broken ({type(error).__name__}: {error})"
    return None


def _try(kernels: "Kernels") -> None:
    kernels.probe()
    if architecture_of(kernels.device) not in _TESTED:
        from .self_check import check_by_value

        check_by_value(kernels)


@cache
def _load(name: str, device: torch.device) -> "Kernels":
    if name == "cute":
        from ..kernels.syrk.sm90.kernels import HopperKernels

        return HopperKernels(device)
    from ..kernels.syrk.triton_products import TritonKernels

    return TritonKernels(device)
