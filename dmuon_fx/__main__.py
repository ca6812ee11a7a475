"""`python -m dmuon_fx` checks an install. Under `torchrun -m dmuon_fx` it checks FSDP2, HSDP and DDP too."""

import argparse
import os
import platform
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from datetime import timedelta
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import dmuon_fx as fx

from .runtime.dispatch import backend_report
from .sharding.dtensor import unwrap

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


class _Model(nn.Module):
    """Its input is its gradient."""

    def __init__(self) -> None:
        super().__init__()
        for name, shape in _SHAPES.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self, grads: dict[str, Tensor]) -> Tensor:
        return torch.stack([(param * grads[name].to(param)).sum() for name, param in self.named_parameters()]).sum()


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
        checks.append(("sharded steps", _sharded_steps, _SHARDED_ADVICE))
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
    return _compare(_train(_Model().to(device)), _expected())


def _sharded_steps(device: torch.device) -> str:
    expected = _expected()
    # NCCL cannot put two ranks on one GPU.
    backend = "nccl" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=3))
    try:
        _say(f"ranks: {dist.get_world_size()}, on {backend}")
        for name, model, replicas, rate in _layouts(device):
            with fx.link_rates(within_node=rate, between_nodes=rate):
                params = _train(model, *[fx.replicated_over()] * isinstance(model, DistributedDataParallel))
            _say(f"  {name}: {_compare(params, expected)}{_compare_replicas(params, replicas) if replicas else ''}")
        return "ok"
    finally:
        dist.destroy_process_group()
        time.sleep(0.2)  # gloo aborts if Python exits before its threads have let go of their last tensors


def _layouts(device: torch.device) -> Iterator[tuple[str, Any, Any, float | None]]:
    """Each one's name, model and group of replicas, and a link rate to plan for."""
    from torch.distributed.fsdp import fully_shard

    ranks = dist.get_world_size()
    yield "FSDP2", fully_shard(_Model().to(device), mesh=dist.init_device_mesh(device.type, (ranks,))), None, None
    replicas = next((count for count in range(2, ranks) if ranks % count == 0), ranks)
    mesh = dist.init_device_mesh(device.type, (replicas, ranks // replicas), mesh_dim_names=("replicate", "shard"))
    for way, rate in (("sharing", 1e18), ("recomputing", 1.0)):
        name = f"HSDP {replicas} x {ranks // replicas}, {way}"
        yield name, fully_shard(_Model().to(device), mesh=mesh), mesh.get_group("replicate"), rate
    yield "DDP", DistributedDataParallel(_Model().to(device)), dist.group.WORLD, None


def _expected() -> dict[str, Tensor]:
    with fx.use_backend("torch"):
        return _train(_Model().double())


def _train(model: nn.Module, *markers: fx.Transform) -> dict[str, Tensor]:
    """Parameters after three steps from zero, on fixed gradients."""
    generator = torch.Generator().manual_seed(0)
    tx = fx.chain(*markers, fx.segment_clip(1.0), fx.muon(0.01, weight_decay=0.1))
    params = dict(getattr(model, "module", model).named_parameters())
    state = tx.init(params)
    for _ in range(3):
        model.zero_grad()
        model({name: torch.randn(shape, generator=generator) for name, shape in _SHAPES.items()}).backward()
        tx.step_({name: param.grad for name, param in params.items()}, state, params)
    return {name: param.detach() for name, param in params.items()}


def _compare(found: dict[str, Tensor], expected: dict[str, Tensor]) -> str:
    errors = []
    for name, whole in expected.items():
        part = whole
        if mesh := getattr(found[name], "device_mesh", None):
            rows = -(-len(whole) // mesh.size(-1))
            part = whole[rows * mesh.get_coordinate()[-1] :][:rows]
        (local,) = unwrap([found[name]])
        errors.append((local.cpu() - part).norm() / (part.norm() if len(part) else 1))
    worst = torch.stack(errors).float().nan_to_num(torch.inf).to(local.device)
    if dist.is_available() and dist.is_initialized():  # so that all ranks pass or fail together
        dist.all_reduce(worst, dist.ReduceOp.MAX)
    for name, error in zip(expected, worst.tolist(), strict=True):
        if error >= _TOLERANCE:
            raise ArithmeticError(f"leaf {name!r} is {error:.1e} from the float64 result; the limit is {_TOLERANCE}")
    return f"ok, within {worst.max():.0e} of float64 on one process"


def _compare_replicas(params: dict[str, Tensor], group: Any) -> str:
    own = torch.cat([x.flatten() for x in unwrap(list(params.values()))])
    dist.all_reduce(greatest := own.clone(), dist.ReduceOp.MAX, group)
    dist.all_reduce(differing := (own != greatest).sum())
    if differing:
        raise ArithmeticError(f"replicas differ in {int(differing)} values")
    return ", and replicas are identical"


if __name__ == "__main__":
    sys.exit(main())
