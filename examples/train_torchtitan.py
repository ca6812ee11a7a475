"""Train torchtitan's Llama-3, or its Qwen3 mixture of experts, with FSDP2, pipeline and expert parallelism.

    pip install torchtitan==0.5.0
    torchrun --standalone --nproc-per-node 4 examples/train_torchtitan.py --model moe --pp 2 --ep 2

It uses NCCL on GPUs and gloo on CPUs. With `--checkpoints`, it resumes from the last one, on any split of the ranks.
`Muon` is all that a job of your own needs: set its `optim.optimizer` to a `Muon.Config`.
"""

import argparse
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.checkpointer.base import ModelWrapper
from torchtitan.components.optim import OptimizersContainer
from torchtitan.config import PrecisionConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import ParallelismContext, parallelism_context
from torchtitan.distributed.local_compile import LocalCompileConfig
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import Decoder, config_utils
from torchtitan.models.common.attention import InnerAttention
from train_fsdp2 import last_checkpoint
from train_gpt import load_rows

import dmuon_fx as fx


class Muon(OptimizersContainer):
    """One optimizer for all of this rank's pipeline stages, so that the clip sees the whole model."""

    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):
        lr: float = 6e-3
        weight_decay: float = 0.1

    def __init__(
        self, config: Config, *, model_parts: list[nn.Module], parallelism_context: ParallelismContext, **_: object
    ) -> None:
        model = nn.Module()
        model.layers = nn.ModuleDict()
        for name, child in (pair for part in model_parts for pair in part.named_children()):
            if name == "layers":
                model.layers.update(child)
            else:
                model.add_module(name, child)
        stages = parallelism_context.get_optional_mesh("pp")
        pipeline = [fx.pipelined_over(stages.get_group())] if stages else []
        clip, muon = fx.segment_clip(1.0, segments="all"), fx.muon(config.lr, weight_decay=config.weight_decay)
        self.optimizers, self.model_parts = [fx.Optimizer(model, fx.chain(*pipeline, clip, muon))], model_parts
        self._post_init(list(model.parameters()))


class CausalAttention(InnerAttention):
    """For rows of one length, laid end to end. torchtitan's own attention cannot train on a CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        length: int

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.length = config.length

    def forward(self, *qkv: Tensor, scale: float | None, enable_gqa: bool, **_: object) -> Tensor:
        heads = (x.unflatten(0, (-1, self.length)).transpose(1, 2) for x in qkv)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=enable_gqa)
        return mixed.transpose(1, 2).flatten(0, 1)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's standard library")
    parser.add_argument("--model", choices=["llama3", "moe"], default="llama3")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--schedule", default="1F1B", help="Interleaved1F1B gives each rank two stages")
    parser.add_argument("--checkpoints", type=Path, help="a folder that every rank can reach")
    sizes = {"pp": 1, "ep": 1, "steps": 100, "layers": 4, "context": 64, "batch": 16, "save-every": 50}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    return parser.parse_args()


def make_model(args: argparse.Namespace, parallelism: ParallelismConfig) -> Decoder.Config:
    """One of torchtitan's debug models, cut down."""
    family, flavor = (llama3, "debugmodel") if args.model == "llama3" else (qwen3, "debugmodel_moe")
    config = family.build_model_config(flavor, parallelism=parallelism, seq_len=args.context)
    config.layers = config.layers[: args.layers]
    for layer in config.layers:
        layer.attention.inner_attention = CausalAttention.Config(length=args.context)
        if args.model == "moe":
            router, sizes = layer.feed_forward.router, {"dim": config.dim, "num_experts": 4, "top_k": 2}
            init = dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), router.gate.param_init["weight"])
            layer.feed_forward = config_utils.make_moe_config(
                num_experts=sizes["num_experts"],
                router=config_utils.make_router_config(
                    **sizes, gate_param_init=router.gate.param_init, score_func=router.score_func
                ),
                routed_experts=config_utils.make_routed_experts_config(
                    **sizes, hidden_dim=64, param_init=init, enable_ep=args.ep > 1
                ),
                enable_sp=False,
            )
    return config


def run_torchtitan_on_cpu() -> None:
    """It assumes a GPU, and an `all_to_all` that takes uneven parts, which gloo's does not."""

    def all_to_all(outputs: list[Tensor], inputs: list[Tensor], group: dist.ProcessGroup) -> None:
        joined, sizes = torch.cat(outputs), list(map(len, outputs))
        dist.all_to_all_single(joined, torch.cat(inputs), sizes, list(map(len, inputs)), group)
        torch._foreach_copy_(outputs, joined.split(sizes))

    parallelism_context.device_type, dist.all_to_all = "cpu", all_to_all


def main() -> None:
    args = parse()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        run_torchtitan_on_cpu()
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    ranks, device = dist.get_world_size(), torch.empty(0, device=args.device).device
    parallelism = ParallelismConfig(
        pipeline_parallel_degree=args.pp,
        pipeline_parallel_schedule=args.schedule,
        num_pp_microbatches=2 * args.pp,
        expert_parallel_degree=args.ep,
        enable_sequence_parallel=False,
    )
    topology = parallelism_context.DistributedTopology(ranks)
    context = ParallelismContext.from_config(parallelism, topology, dump_folder="")
    options = {
        "parallelism_context": context,
        "parallelism": parallelism,
        "precision": PrecisionConfig(param_dtype="bfloat16" if args.device == "cuda" else "float32"),
        "local_compile": LocalCompileConfig(),
        "activation_remat": None,
        "dump_folder": "",
    }

    def loss_of(logits: Tensor, targets: Tensor) -> tuple[Tensor, dict]:
        """This rank's term of the mean, and no metrics: torchtitan adds the ranks' gradients up."""
        return nn.functional.cross_entropy(logits.float(), targets, reduction="sum") / (args.batch * args.context), {}

    torch.manual_seed(0)
    config = make_model(args, parallelism)
    with context.activate_spmd(), torch.no_grad():
        model = config.build()
        model.init_states()
    model.to(device)
    if context.pp_enabled:
        schedule, parts, is_first, is_last = model.pipeline(
            training=TrainingConfig(), device=device, model_config=config, loss_fn=loss_of, **options
        )
    else:
        parts = [model.parallelize(**options)]
    for module in (x for part in parts for x in part.modules() if isinstance(x, FSDPModule) and args.device == "cpu"):
        module.set_force_sum_reduction_for_comms(True)  # gloo has no other
    optimizers = Muon.Config().build(model_parts=parts, parallelism_context=context)

    checkpoint = {"model": ModelWrapper(parts), "optimizer": optimizers, "step": torch.tensor(0)}
    if last := last_checkpoint(args.checkpoints):
        dcp.load(checkpoint, checkpoint_id=last)

    rows, _ = load_rows(args.text, args.context)
    for step in range(int(checkpoint["step"]) + 1, args.steps + 1):
        batch = torch.randint(len(rows), (args.batch,), generator=torch.Generator().manual_seed(step))
        own = rows[batch.chunk(context.dp_shard)[dist.get_rank() % context.dp_shard]].to(device, torch.int64)
        inputs, targets, losses = own[:, :-1].flatten(), own[:, 1:].flatten(), []
        positions = torch.arange(args.context, device=device).repeat(len(own))
        with context.activate_spmd():
            if context.pp_enabled:
                last_stage = {"target": targets, "losses": losses} if is_last else {}
                schedule.step(*[inputs] * is_first, positions=positions, **last_stage)
            else:
                losses.append(loss_of(parts[0](inputs, positions), targets)[0])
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
