"""Sharded steps on Llama-3-8B under FSDP2's layout.

python -m benchmarks.sharding --device cpu     plans alone, for 8 to 1,024 ranks; nothing is allocated
python -m benchmarks.sharding --device cuda    also rank 0's host time, with collectives that move nothing
torchrun --nproc-per-node 8 -m benchmarks.sharding --device cuda     the step's wall time on real GPUs

Under torchrun with one rank, it times plain tensors too.
"""

import argparse
import math
import os
import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import dmuon_fx as fx
from benchmarks.workloads import WORKLOADS, Shapes, decoder, random_tree
from dmuon_fx.sharding import rounds
from dmuon_fx.sharding.owners import Exchange, Job, cost
from dmuon_fx.sharding.traffic import traffic

TX = fx.chain(fx.segment_clip(1.0), fx.muon(3e-4, weight_decay=0.1))
WARM_UP = 4  # steps, in which the allocator settles and graphs are captured


def llama_3_8b() -> Shapes:
    body = decoder(32, 4096, 4096, 1024, 14336, vocabulary=128256)
    return body | {"lm_head.weight": body["embed.weight"], "norm.weight": (4096,)}


def sharded_tree(shapes: Shapes, device: str) -> dict[str, Tensor]:
    mesh = init_device_mesh("cpu" if device == "meta" else device, (dist.get_world_size(),))
    tree = {}
    for path, shape in shapes.items():
        whole = torch.empty(shape, device="meta")
        chunk = math.ceil(shape[0] / mesh.size())
        shard = torch.randn(whole[chunk * dist.get_rank() :][:chunk].shape, device=device)
        tree[path] = DTensor.from_local(shard, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    return tree


def time_steps(params: dict[str, Tensor], device: str, steps: int) -> tuple[float, float, float]:
    """Median milliseconds until `step_` returns and until the device is done, and the first step's seconds."""
    grads, state = {path: param * 1e-3 for path, param in params.items()}, TX.init(params)
    synchronize = torch.get_device_module(device).synchronize
    host, wall = [], []
    for _ in range(WARM_UP + steps):
        synchronize()
        start = time.perf_counter()
        TX.step_(grads, state, params)
        host.append(time.perf_counter() - start)
        synchronize()
        wall.append(time.perf_counter() - start)
    return 1e3 * statistics.median(host[WARM_UP:]), 1e3 * statistics.median(wall[WARM_UP:]), host[0]


def bytes_of_all_ranks(jobs: list[Job]) -> int:
    """Every piece but the owner's makes two trips, the first with a header."""
    sizes = [(job.held + -job.held % rounds.ALIGNMENT) * 4 + (job.held > 0) * rounds.HEADER * 2 for job in jobs]
    return sum(int(size.sum() - size[job.owner]) for size, job in zip(sizes, jobs, strict=True))


def plan_figures(shapes: Shapes) -> list[str]:
    params = sharded_tree(shapes, "meta")
    with mock.patch.object(rounds, "wire_is_16_bits", return_value=True):  # as on a GPU
        start = time.perf_counter()
        found = traffic(plan := TX.plan(params))
        seconds = time.perf_counter() - start
    jobs = [job for phase in plan.phases if isinstance(phase, Exchange) for job in phase.jobs]
    matrices = [fusion.leaf for fusion in plan.fusions if fusion.matrix]
    (flops,) = found.flops.values()
    bound = max(flops.mean(), *(cost(job.block) for job in jobs))
    return [
        f"{flops.max() / flops.sum():.2%}",
        f"{flops.max() / bound:.3f}×",
        f"{bytes_of_all_ranks(jobs) / sum(x.shape.numel() for x in matrices):.3f}",
        f"{found.bytes_sent / 1e6:,.0f} MB",
        f"{found.all_reduces} + {found.all_to_alls}",
        f"{seconds:.2f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 256, 1024], help="each at least 2")
    parser.add_argument("--model", choices=["llama-3-8b", *WORKLOADS], default="llama-3-8b")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    shapes = WORKLOADS.get(args.model) or llama_3_8b()

    if "WORLD_SIZE" in os.environ:
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
        host, wall, _ = time_steps(sharded_tree(shapes, args.device), args.device, args.steps)
        if dist.get_rank() == 0:
            print(f"{dist.get_world_size()} ranks: {wall:.2f} ms a step, of which the host takes {host:.2f} ms")
        if dist.get_world_size() == 1:
            host, wall, _ = time_steps(random_tree(shapes, args.device), args.device, args.steps)
            print(f"plain tensors: {wall:.2f} ms a step, of which the host takes {host:.2f} ms")
        dist.barrier()
        dist.destroy_process_group()
        return

    TX.plan({"w": torch.empty(2, 2), "b": torch.empty(2)})  # torch imports its meta kernels on first use
    titles = ["ranks", "busiest rank's FLOPs", "against the bound", "bytes a parameter", "rank 0 sends"]
    titles += ["all-reduces + all-to-alls", "planning", *["first step", "host time"] * (args.device == "cuda")]
    print("|", " | ".join(titles), "|\n|" + "---|" * len(titles))
    for ranks in args.ranks:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        row = [f"{ranks:,}", *plan_figures(shapes)]
        if args.device == "cuda":
            host, _, first = time_steps(sharded_tree(shapes, "cuda"), "cuda", args.steps)
            row += [f"{first:.2f} s", f"{host:.2f} ms"]
        print("|", " | ".join(row), "|", flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
