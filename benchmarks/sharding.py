"""The sharded step: `fx.Optimizer.step` with a clip and Muon, in float32.

python -m benchmarks.sharding [CASE ...]           rank 0 on one GPU, with a simulated link (benchmarks/link.py)
python -m benchmarks.sharding --plans [CASE ...]   balance and bytes alone; nothing is allocated
torchrun --nproc-per-node 8 -m benchmarks.sharding [CASE ...]     the wall time on real GPUs

A case is a layout, then any of +heads (attention's matrices split by head) and +normuon. The layouts are fsdpN,
hsdpRxN, fsdpNxT (with tensor parallelism) and ddpN, and for a mixture of experts moeN (FSDP2 cuts each expert's rows)
and moeNxE (over expert parallelism). The model is Llama-3-8B, but llama-1b for DDP and 12 layers of Qwen3-30B-A3B.
"""

import argparse
import fcntl
import math
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import dmuon_fx as fx
from benchmarks.measure import print_table
from benchmarks.workloads import WORKLOADS, Shapes, decoder
from dmuon_fx.sharding.traffic import assignments_of, flops_by_rank, traffic

CASES = ["fsdp8", "fsdp64", "fsdp256", "hsdp2x8", "hsdp8x8", "ddp8"]
CASES += ["fsdp4x2", "fsdp8+heads", "fsdp8+normuon", "moe8", "moe2x4"]
WARM_UP = 3  # steps, in which the allocator settles and graphs are built


def llama_3_8b() -> Shapes:
    body = decoder(32, 4096, 4096, 1024, 14336, vocabulary=128256)
    return body | {"lm_head.weight": body["embed.weight"], "norm.weight": (4096,)}


class Case(NamedTuple):
    kind: str
    mesh_shape: tuple[int, ...]
    options: list[str]

    @classmethod
    def parse(cls, text: str) -> "Case":
        if not (match := re.fullmatch(r"(fsdp|hsdp|ddp|moe)(\d+(?:x\d+)?)((?:\+heads|\+normuon)*)", text)):
            raise SystemExit(f"there is no case {text!r}. See --help.")
        return cls(match[1], tuple(map(int, match[2].split("x"))), match[3].split("+")[1:])

    def chain(self) -> fx.Transform:
        heads = {"*.[qkv]_proj.weight": fx.Rearrange("(h d) i -> h d i", d=128)} if "heads" in self.options else None
        beta = 0.95 if "normuon" in self.options else None
        muon = fx.muon(3e-4, weight_decay=0.1, matrices=heads, normuon_beta=beta)
        return fx.chain(*[fx.replicated_over()] * (self.kind == "ddp"), fx.segment_clip(1.0), muon)

    def tree(self, mesh: DeviceMesh, device: str, model: str | None = None) -> dict[str, Tensor]:
        models = {"ddp": WORKLOADS["llama-1b"], "moe": decoder(12, 2048, 4096, 512, 768, 151936, experts=128)}
        shapes = WORKLOADS[model] if model else models.get(self.kind) or llama_3_8b()
        if self.kind == "ddp":
            return {path: torch.randn(shape, device=device) for path, shape in shapes.items()}
        return {path: dtensor(shape, mesh, self.placements(path), device) for path, shape in shapes.items()}

    def placements(self, path: str) -> list[Placement]:
        if self.kind == "hsdp":
            return [Replicate(), Shard(0)]
        if path.endswith("experts"):
            return [Shard(1), Shard(0)][: len(self.mesh_shape)]
        if self.kind == "moe" or len(self.mesh_shape) == 1:
            return [Shard(0)] * len(self.mesh_shape)
        if "norm" in path:
            return [Shard(0), Replicate()]
        by_columns = "o_proj" in path or "down_proj" in path
        return [Shard(0), Shard(1)] if by_columns else [_StridedShard(0, split_factor=self.mesh_shape[1]), Shard(0)]


def dtensor(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement], device: str) -> DTensor:
    whole = torch.empty(shape, device="meta")
    local = torch.randn(compute_local_shape_and_global_offset(whole.shape, mesh, placements)[0], device=device)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


@contextmanager
def fake_world(device: str, *mesh_shape: int, rank: int = 0) -> Iterator[DeviceMesh]:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=math.prod(mesh_shape))
    try:
        yield init_device_mesh(device, mesh_shape)
    finally:
        dist.destroy_process_group()


def compiled_step(case: Case, mesh: DeviceMesh, args: argparse.Namespace) -> Callable[[], Any]:
    torch.manual_seed(0)  # so that replicas are alike
    params = {path: torch.nn.Parameter(x) for path, x in case.tree(mesh, args.device, args.model).items()}
    for param in params.values():
        param.grad = param.detach().clone()
    step = fx.Optimizer(params, case.chain()).step
    step()  # it compiles the kernels
    return step


def milliseconds(step: Callable[[], Any], args: argparse.Namespace) -> tuple[float, float]:
    """The medians until the device is done, and until the call returns."""
    synchronize, times = torch.get_device_module(args.device).synchronize, []
    for _ in range(WARM_UP + args.steps):
        synchronize()
        start = time.perf_counter()
        step()
        returned = time.perf_counter()
        synchronize()
        times.append((time.perf_counter() - start, returned - start))
    wall, host = zip(*times[WARM_UP:], strict=True)
    return 1e3 * statistics.median(wall), 1e3 * statistics.median(host)


def simulate(args: argparse.Namespace, name: str) -> list[object]:
    from benchmarks.link import SimulatedLink  # it needs Triton

    case, link = Case.parse(name), SimulatedLink(**rates(args), latency=args.latency, multiprocessors=args.sms)
    world = fake_world("cuda", *case.mesh_shape)
    with world as mesh, link.installed(), fx.link_rates(**rates(args)), open(args.lock, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # cases warm up together, and are timed alone
        step = compiled_step(case, mesh, args)
        torch.cuda.synchronize()
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        link.seconds = 0.0
        wall, host = milliseconds(step, args)
        collectives, link.free = 1e3 * link.seconds / (WARM_UP + args.steps), True
        return [name, wall, milliseconds(step, args)[0], collectives, host]


def plan(args: argparse.Namespace, name: str) -> list[object]:
    case, on_a_gpu = Case.parse(name), mock.patch("dmuon_fx.sharding.rounds.wire_is_16_bits", return_value=True)
    with fake_world("cpu", *case.mesh_shape) as mesh, on_a_gpu, fx.link_rates(**rates(args)):
        made = case.chain().plan(case.tree(mesh, "meta", args.model))
        found, work = traffic(made), flops_by_rank(assignments_of(made)).values()
    megabytes = (f"{size / 1e6:,.0f}" for size in (found.bytes_sent, found.bytes_gathered))
    return [name, max(work) / 1e12, max(work) / statistics.mean(work), found.all_to_alls, found.gathers, *megabytes]


def measure(args: argparse.Namespace, name: str) -> list[object]:
    case = Case.parse(name)
    return [name, *milliseconds(compiled_step(case, init_device_mesh(args.device, case.mesh_shape), args), args)]


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.tensor"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def rates(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("within_node", "between_nodes", "node_size")}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES)}; under torchrun, FSDP2 and DDP on all")
    parser.add_argument("--plans", action="store_true")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", choices=WORKLOADS, help="in place of the case's own")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--within-node", type=float, default=350e9, help="bytes a second; default: %(default)g")
    parser.add_argument("--between-nodes", type=float, default=45e9, help="bytes a second; default: %(default)g")
    parser.add_argument("--node-size", type=int, default=8, help="default: %(default)d")
    parser.add_argument("--latency", type=float, default=20e-6, help="seconds a collective; default: %(default)g")
    parser.add_argument("--sms", type=int, default=16, help="that a collective holds; default: %(default)d")
    parser.add_argument("--jobs", type=int, default=1, help="cases that warm up side by side, in up to 20 GB each")
    parser.add_argument("--lock", default=f"{tempfile.gettempdir()}/dmuon_fx.lock", help="a file held while timing")
    return parser.parse_args()


def main() -> None:
    args = parse()
    if ranks := os.environ.get("WORLD_SIZE"):
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
        rows = [measure(args, name) for name in args.cases or (f"fsdp{ranks}", f"ddp{ranks}")]
        if dist.get_rank() == 0:
            print_table(["case", "ms a step", "host"], rows)
        dist.barrier()
        dist.destroy_process_group()
    elif args.plans or args.device == "cpu":
        header = [
            "case",
            "busiest rank's TFLOP",
            "against the mean",
            "all-to-alls",
            "gathers",
            "MB sent",
            "MB gathered",
        ]
        print_table(header, map(partial(plan, args), args.cases or CASES))
    else:
        with ThreadPoolExecutor(args.jobs) as pool:
            header = ["case", "ms a step", "with free collectives", "collectives end to end", "host"]
            print_table(header, [])
            for row in pool.map(partial(in_new_process, simulate, args), args.cases or CASES):  # each takes a while
                print(f"| {row[0]} |", " | ".join(f"{cell:.2f}" for cell in row[1:]), "|", flush=True)


if __name__ == "__main__":
    main()
