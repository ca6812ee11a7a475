"""Times a step whose state is in host memory, and one under FSDP2's CPUOffloadPolicy against fused AdamW there."""

import argparse
from functools import partial

import optree
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import dmuon_fx as fx

from .measure import milliseconds, print_table
from .workloads import MODELS, Shapes, random_tree

RECIPE = fx.chain(fx.segment_clip(1.0), fx.muon(3e-4, weight_decay=0.1))
CHAINS = {"clip and Muon": RECIPE, "AdamW": fx.adamw_update(3e-4)}
_time = partial(milliseconds, repeats=7, warm_up=3)


def offloaded_state(recipe: fx.Transform, shapes: Shapes) -> list[float]:
    """The rate counts the state once, over the whole step's time: each byte goes to the GPU and comes back."""
    params, grads = random_tree(shapes), random_tree(shapes)
    resident = _time(partial(recipe.step_, grads, recipe.init(params), params))
    tx, before = fx.chain(recipe, fx.offload_state()), torch.cuda.memory_allocated()
    state = tx.init(params)
    on_device = torch.cuda.memory_allocated() - before
    on_host = sum(x.nbytes for x in optree.tree_leaves(state) if x.is_cpu)
    offloaded = _time(partial(tx.step_, grads, state, params))
    return [resident, offloaded, on_host / 1e9, on_device / 1e6, on_host / offloaded / 1e6]


class Weights(torch.nn.Module):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.all = torch.nn.ParameterList(random_tree(shapes).values())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * sum(p.square().sum() for p in self.all)


def offloaded_model(shapes: Shapes) -> list[float]:
    model = fully_shard(Weights(shapes), offload_policy=CPUOffloadPolicy())
    model(torch.ones((), device="cuda")).backward()
    ours = _time(fx.Optimizer(list(zip(shapes, model.parameters(), strict=True)), RECIPE).step)
    adamw = _time(torch.optim.AdamW(model.parameters(), 3e-4, fused=True).step)
    return [ours, adamw, adamw / ours]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["gpt2-124m", "llama-284m"], help=f"of {list(MODELS)}")
    models = parser.parse_args().models
    torch.cuda.set_device(0)
    header = ["model", "chain", "state on the GPU, ms", "offloaded, ms", "host, GB", "device, MB", "GB/s each way"]
    print_table(header, ([name, x, *offloaded_state(CHAINS[x], MODELS[name])] for name in models for x in CHAINS))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    print()
    header = ["CPUOffloadPolicy", "clip and Muon, ms", f"fused AdamW, {torch.get_num_threads()} threads, ms", "ratio"]
    print_table(header, ([name, *offloaded_model(MODELS[name])] for name in models))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
