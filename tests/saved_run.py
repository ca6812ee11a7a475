"""The run whose checkpoints are in fixtures/v1. With dmuon_fx 0.3.0 on the path, running this file writes them."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import dmuon_fx as fx

FOLDER = Path(__file__).parent / "fixtures" / "v1"
STEPS = 3


def values(step, shape):
    """Not from a random generator, whose stream may change with torch's version."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) + step).square().sin().view(shape)


def new_model():
    """0.3.0 gave Muon to the depthwise filter and to `latents`, and read the transposed convolution as any other."""
    model, block = nn.Module(), nn.ModuleDict()
    block["conv1d"] = nn.Conv1d(16, 16, 4, groups=16, bias=False)
    block["deconv"] = nn.ConvTranspose1d(6, 4, 2, bias=False)
    block["proj"] = nn.Linear(4, 6)
    block.latents = nn.Parameter(torch.empty(4, 6))
    model.embed, model.layers = nn.Embedding(5, 4), nn.ModuleList([block])
    model.head = nn.Linear(6, 4, bias=False)
    model.double().load_state_dict({name: values(-7, p.shape) for name, p in model.named_parameters()})
    return model


def new_chain(scheduled=False):
    lr = fx.warmup_cosine(0.02, 2, 9) if scheduled else 0.02
    return fx.chain(fx.segment_clip(1.0), fx.muon(lr, weight_decay=0.1, schedule=fx.JORDAN))


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def whole(model):
    return {name: p.full_tensor() if isinstance(p, DTensor) else p.clone() for name, p in model.state_dict().items()}


def set_grads(model, step):
    for param in model.parameters():
        grad = values(step, param.shape)
        if isinstance(param, DTensor):
            grad = DTensor.from_local(grad, param.device_mesh).redistribute(placements=param.placements)
        param.grad = grad


def step_functional(model, tx, state, steps):
    params = dict(model.named_parameters())
    for step in steps:
        set_grads(model, step)
        tx.step_({name: param.grad for name, param in params.items()}, state, params)


def step_optimizer(model, opt, steps):
    for step in steps:
        set_grads(model, step)
        opt.step()


def functional_run(model):
    state = new_chain(scheduled=True).init(dict(model.named_parameters()))
    step_functional(model, new_chain(scheduled=True), state, range(STEPS))
    return state


def optimizer_run(model, scheduled):
    opt = fx.Optimizer(model.named_parameters(), new_chain(scheduled))
    opt.param_groups[1]["lr"] *= 0.5  # so that a resume has to bring the groups' values along
    step_optimizer(model, opt, range(STEPS))
    return opt


def _write_files():
    """The states after STEPS steps. weights.pt has each run's weights then, and after each of two more steps."""
    model = new_model()
    state = functional_run(model)
    torch.save(state, FOLDER / "functional.pt")
    weights = {"functional": [whole(model)]}
    for step in (STEPS, STEPS + 1):
        step_functional(model, new_chain(scheduled=True), state, [step])
        weights["functional"].append(whole(model))
    for name, scheduled in (("optimizer", False), ("scheduled", True)):
        model = new_model()
        opt = optimizer_run(model, scheduled)
        torch.save(opt.state_dict(), FOLDER / f"{name}.pt")
        weights[name] = [whole(model)]
        for step in (STEPS, STEPS + 1):
            step_optimizer(model, opt, [step])
            weights[name].append(whole(model))
    torch.save(weights, FOLDER / "weights.pt")


def _write_distributed(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    os.chdir(FOLDER)  # a checkpoint records the path that it was given
    dcp.save({"state": functional_run(shard(new_model()))}, checkpoint_id="functional")
    model = shard(new_model())
    opt = optimizer_run(model, scheduled=False)
    for name, flat in (("optimizer", False), ("flattened", True)):
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        dcp.save({"optimizer": get_optimizer_state_dict(model, opt, options=options)}, checkpoint_id=name)
    step_optimizer(model, opt, [STEPS])
    torch.testing.assert_close(whole(model), torch.load("weights.pt")["optimizer"][1], rtol=0, atol=1e-12)
    dist.destroy_process_group()


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    _write_files()
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_write_distributed, (f"{scratch}/store",), nprocs=2)
