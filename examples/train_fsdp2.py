"""Train the byte-level GPT under FSDP2: `torchrun --standalone --nproc-per-node 2 examples/train_fsdp2.py`.

It uses NCCL on GPUs and gloo on CPUs. With `--checkpoints`, it resumes from the last one, on any number of ranks.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from train_gpt import GPT, load_rows

import dmuon_fx as fx


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's standard library")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--checkpoints", type=Path, help="a folder that every rank can reach")
    parser.add_argument("--lr", type=float, default=6e-3)
    sizes = {"steps": 200, "width": 128, "layers": 3, "context": 64, "batch": 24, "save-every": 50, "log-every": 10}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")
    if args.batch % int(os.environ["WORLD_SIZE"]):
        parser.error("--batch counts the rows of all ranks together, so it must be a multiple of their number")
    return args


def last_checkpoint(folder: Path | None) -> Path | None:
    """The metadata is written last, so a save that was cut short has none."""
    return max((file.parent for file in folder.glob("step-*/.metadata")), default=None) if folder else None


def main() -> None:
    args = parse()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(args.device, (ranks,))
    rows, _ = load_rows(args.text, args.context)

    torch.manual_seed(0)
    model = GPT(args.width, args.layers, args.context)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    params = dict(model.named_parameters())
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(args.lr, weight_decay=0.1))
    state = tx.init(params)

    checkpoint = {"model": model.state_dict(), "optimizer": state}  # both are updated, and loaded, in place
    if last := last_checkpoint(args.checkpoints):
        dcp.load(checkpoint, checkpoint_id=last)

    for step in range(int(state["count"] + state["skipped"]) + 1, args.steps + 1):
        batch = torch.randint(len(rows), (args.batch,), generator=torch.Generator().manual_seed(step))
        loss = model(rows[batch[rank::ranks]].to(args.device))
        loss.backward()
        tx.step_({path: param.grad for path, param in params.items()}, state, params)
        model.zero_grad()
        if step % args.log_every == 0:
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step} loss {total.item() / ranks:.4f}", flush=True)
        if args.checkpoints and step % args.save_every == 0:
            dcp.save(checkpoint, checkpoint_id=args.checkpoints / f"step-{step:08}")
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.2)  # gloo aborts if Python exits before its threads have let go of their last tensors


if __name__ == "__main__":
    main()
