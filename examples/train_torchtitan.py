"""Train torchtitan's Llama-3, or its Qwen3 mixture of experts, with FSDP2, pipeline and expert parallelism.

    pip install torchtitan==0.2.2
    torchrun --standalone --nproc-per-node 4 examples/train_torchtitan.py --model moe --pp 2 --ep 2

It uses NCCL on GPUs and gloo on CPUs. With `--checkpoints`, it resumes from the last one, on any split of the ranks.
`build_optimizers` is all that a job of your own needs: make it the `build_optimizers_fn` of your `TrainSpec`.
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.checkpoint import ModelWrapper
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.config import JobConfig, Optimizer
from torchtitan.distributed import ParallelDims, parallel_dims
from torchtitan.distributed.pipeline_parallel import pipeline_llm
from torchtitan.models import llama3, moe, qwen3
from train_fsdp2 import last_checkpoint
from train_gpt import load_rows

import dmuon_fx as fx


def build_optimizers(parts: list[nn.Module], config: Optimizer, dims: ParallelDims, *_: object) -> OptimizersContainer:
    """One optimizer for all of this rank's pipeline stages, so that the clip sees the whole model."""
    model = nn.Module()
    model.layers = nn.ModuleDict()
    for name, child in (pair for part in parts for pair in part.named_children()):
        if name == "layers":
            model.layers.update(child)
        else:
            model.add_module(name, child)
    pipeline = [fx.pipelined_over(dims.get_mesh("pp").get_group())] if dims.pp_enabled else []
    clip, muon = fx.segment_clip(1.0, segments="all"), fx.muon(config.lr, weight_decay=config.weight_decay)
    return OptimizersContainer([model], lambda _: fx.Optimizer(model, fx.chain(*pipeline, clip, muon)), {})


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's standard library")
    parser.add_argument("--model", choices=["llama3", "moe"], default="llama3")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--schedule", default="1F1B", help="Interleaved1F1B gives each rank two stages")
    parser.add_argument("--checkpoints", type=Path, help="a folder that every rank can reach")
    sizes = {"pp": 1, "ep": 1, "steps": 100, "width": 128, "layers": 4, "context": 64, "batch": 16, "save-every": 50}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    return parser.parse_args()


def make_model(args: argparse.Namespace) -> tuple[nn.Module, object, object]:
    """The model, its arguments, and the function that shards it."""
    sizes = {"dim": args.width, "n_layers": args.layers, "n_heads": 4, "vocab_size": 256, "max_seq_len": args.context}
    if args.model == "llama3":
        model_args = llama3.TransformerModelArgs(**sizes, multiple_of=32)
        return llama3.Transformer(model_args), model_args, llama3.parallelize_llama
    experts = moe.MoEArgs(num_experts=4, num_shared_experts=0, top_k=2, use_grouped_mm=False, load_balance_coeff=None)
    sizes |= {"n_kv_heads": 2, "head_dim": args.width // 4, "moe_inter_dim": args.width}
    model_args = qwen3.Qwen3ModelArgs(**sizes, moe_enabled=True, moe_args=experts)
    return qwen3.Qwen3Model(model_args), model_args, qwen3.parallelize_qwen3


def make_config(args: argparse.Namespace, local_batch: int) -> JobConfig:
    config = JobConfig()
    config.optimizer.lr, config.optimizer.weight_decay = 6e-3, 0.1
    config.training.seq_len, config.training.local_batch_size = args.context, local_batch
    config.training.mixed_precision_param = "bfloat16" if args.device == "cuda" else "float32"
    config.activation_checkpoint.mode = "none"
    config.parallelism.pipeline_parallel_degree, config.parallelism.pipeline_parallel_schedule = args.pp, args.schedule
    config.parallelism.pipeline_parallel_microbatch_size = max(1, local_batch // (2 * args.pp))
    return config


def run_torchtitan_on_cpu() -> None:
    """It assumes a GPU in these three places."""
    parallel_dims.device_type = "cpu"
    moe.utils.generate_permute_indices = partial(moe.utils.generate_permute_indices, use_cpu=True)
    torch.histc = lambda experts, bins, **_: experts.bincount(minlength=bins)


def main() -> None:
    args = parse()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        run_torchtitan_on_cpu()
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    ranks, device = dist.get_world_size(), torch.empty(0, device=args.device).device
    dims = ParallelDims(dp_replicate=1, dp_shard=-1, cp=1, tp=1, pp=args.pp, ep=args.ep, etp=1, world_size=ranks)
    config = make_config(args, args.batch // dims.dp_shard)

    def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
        """This rank's term of the mean: torchtitan adds the ranks' gradients up."""
        total = nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        return total / (args.batch * args.context)

    torch.manual_seed(0)
    model, model_args, parallelize = make_model(args)
    with torch.no_grad():
        model.init_weights()
    model.to(device)
    if dims.pp_enabled:
        schedule, parts, is_first, is_last = pipeline_llm(model, dims, config, device, model_args, parallelize, loss_of)
    else:
        parts = [parallelize(model, dims, config)]
    for module in (x for part in parts for x in part.modules() if isinstance(x, FSDPModule) and args.device == "cpu"):
        module.set_force_sum_reduction_for_comms(True)  # gloo has no other
    optimizers = build_optimizers(parts, config.optimizer, dims)

    checkpoint = {"model": ModelWrapper(parts), "optimizer": optimizers, "step": torch.tensor(0)}
    if last := last_checkpoint(args.checkpoints):
        dcp.load(checkpoint, checkpoint_id=last)

    rows, _ = load_rows(args.text, args.context)
    for step in range(int(checkpoint["step"]) + 1, args.steps + 1):
        batch = torch.randint(len(rows), (args.batch,), generator=torch.Generator().manual_seed(step))
        own = rows[batch.chunk(dims.dp_shard)[dist.get_rank() % dims.dp_shard]].to(device, torch.int64)
        inputs, targets, losses = own[:, :-1].contiguous(), own[:, 1:].contiguous(), []
        if dims.pp_enabled:
            schedule.step(*[inputs] * is_first, target=targets if is_last else None, losses=losses if is_last else None)
        else:
            losses.append(loss_of(parts[0](inputs), targets))
            losses[0].backward()
        optimizers.step()
        optimizers.zero_grad()
        dist.all_reduce(loss := sum(losses, torch.zeros((), device=device)).detach())
        if dist.get_rank() == 0:
            norm = fx.clip_stats(optimizers.optimizers[0].chain_state)["all"]["norm"]
            print(f"step {step} norm {norm:.4f} loss {loss:.4f}", flush=True)
        if args.checkpoints and step % args.save_every == 0:
            checkpoint["step"].fill_(step)
            dcp.save(checkpoint, checkpoint_id=args.checkpoints / f"step-{step:08}")
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.2)  # gloo aborts if Python exits before its threads have let go of their last tensors


if __name__ == "__main__":
    main()
