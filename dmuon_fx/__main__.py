"""`python -m dmuon_fx` checks an install. Under `torchrun -m dmuon_fx` it checks the collectives too."""

import argparse
import os
import platform
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from importlib import metadata

import torch
import torch.distributed as dist
from torch import Tensor

import dmuon_fx as fx

from .runtime.dispatch import backend_report

_PACKAGES = ("dmuon-fx", "torch", "optree", "einops", "numpy", "triton", "nvidia-cutlass-dsl", "llvmlite")
# Wide, tall, odd and stacked matrices, and the two kinds of leaf that take AdamW.
_SHAPES = {
    "up": (768, 256),
    "down": (256, 768),
    "odd": (67, 131),
    "experts": (4, 64, 96),
    "embed": (50, 64),
    "bias": (7,),
}
_TOLERANCE = 0.02  # 16-bit products stay well under it; a faulty kernel does not

_BACKEND_ADVICE = (
    "Correct DMUON_FX_BACKEND if it is set. Otherwise reinstall the package that the error names, and see that Triton "
    "has a C compiler and a writable cache. DMUON_FX_BACKEND=torch trains without the kernels."
)
_STEP_ADVICE = (
    "Run again with DMUON_FX_BACKEND=triton, then with DMUON_FX_BACKEND=torch, and train on the first that passes. "
    "If neither does, reinstall torch for this machine's driver."
)
_SHARDED_ADVICE = "If a plain step passed, the fault is between the ranks: run again with NCCL_DEBUG=INFO."


def main() -> int:
    argparse.ArgumentParser(prog="python -m dmuon_fx", description=__doc__).parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    _say(f"python {platform.python_version()}, " + ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    _say(f"device: {device}" + (f", {torch.cuda.get_device_name()}" if device.type == "cuda" else ""))
    checks = [("backend", _backends, _BACKEND_ADVICE), ("step", _plain_step, _STEP_ADVICE)]
    if dist.is_available() and dist.is_torchelastic_launched():
        checks.append(("sharded step", _sharded_step, _SHARDED_ADVICE))
    for name, check, advice in checks:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "dmuon_fx falls back")  # training would go on, but it is a fault
                _say(f"{name}: {check(device)}")
        except Exception as error:
            traceback.print_exc()
            print(f"{name}: FAILED: {error}\n{advice}", file=sys.stderr)
            return 1
    return 0


def _say(line: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(line, flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _backends(device: torch.device) -> str:
    return "\n  ".join(backend_report(device))


def _plain_step(device: torch.device) -> str:
    return _compare(lambda value: value.to(device, torch.float32), lambda param: param)


def _sharded_step(device: torch.device) -> str:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    # NCCL cannot put two ranks on one GPU.
    backend = "nccl" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=3))
    try:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))

        def shard(value: Tensor) -> DTensor:
            return distribute_tensor(value.to(device, torch.float32), mesh, [Shard(0)])

        return f"{_compare(shard, DTensor.full_tensor)}, on {mesh.size()} {backend} ranks"  # type: ignore[arg-type]
    finally:
        dist.destroy_process_group()
        time.sleep(0.2)  # gloo aborts if Python exits before its threads have let go of their last tensors


def _compare(place: Callable[[Tensor], Tensor], gather: Callable[[Tensor], Tensor]) -> str:
    with fx.use_backend("torch"):
        expected = _train(torch.clone)
    found = _train(place)
    errors = {name: ((gather(found[name]).cpu() - x).norm() / x.norm()).item() for name, x in expected.items()}
    for name, error in errors.items():
        if not error < _TOLERANCE:
            raise ArithmeticError(f"leaf {name!r} is {error:.1e} from the float64 result; the limit is {_TOLERANCE}")
    return f"ok, within {max(errors.values()):.0e} of float64"


def _train(place: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Parameters after three steps from zero, on fixed gradients."""
    generator = torch.Generator().manual_seed(0)
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(0.01, weight_decay=0.1))
    params = {name: place(torch.zeros(shape, dtype=torch.float64)) for name, shape in _SHAPES.items()}
    state = tx.init(params)
    for _ in range(3):
        grads = {name: place(torch.randn(shape, generator=generator).double()) for name, shape in _SHAPES.items()}
        tx.step_(grads, state, params)
    return params


if __name__ == "__main__":
    sys.exit(main())
