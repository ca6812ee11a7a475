"""Models under `fully_shard`, `parallelize_module` and DDP train as they do on one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from sharded import (
    assert_matches,
    assert_replicas_identical,
    assert_steps_match,
    mesh_of,
    recipe,
    shard,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import dmuon_fx as fx

DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(12, 12, 12) / 12)

    def forward(self, x):
        weight = self.weight
        if isinstance(weight, DTensor):
            weight = weight.full_tensor()
        return torch.einsum("bti,eio->bteo", x, weight).tanh().mean(2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 12)
        self.norm = nn.LayerNorm(12)
        self.up, self.down = nn.Linear(12, 24), nn.Linear(24, 12)
        self.experts = Experts()
        self.odd = nn.Linear(12, 5)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.down(self.up(self.norm(x)).tanh())
        return self.odd(x + self.experts(x)).sin().mean()


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def expert_parallel(model, mesh):
    model.experts.weight = nn.Parameter(shard(model.experts.weight, mesh, Shard(0)))
    return model


def sequence_parallel(model, mesh):
    """The norm sees a slice of the sequence, so its gradients are `Partial`."""
    model.norm.register_forward_pre_hook(lambda _, x: DTensor.from_local(x[0], mesh, [Replicate()]))
    plan = {"norm": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def fsdp(model, mesh, **options):
    for module in (model.up, model.experts, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def assert_trains_alike(device, dtype, parallelize, data_mesh=None, tx=None):
    single = Model().to(device, dtype)
    model = parallelize(copy.deepcopy(single))
    tx = tx or recipe()
    whole, params = dict(single.named_parameters()), dict(getattr(model, "module", model).named_parameters())
    start = {path: param.detach().clone() for path, param in whole.items()}
    expected_state, state = recipe().init(whole), tx.init(params)
    for step in range(3):
        tokens = torch.randint(11, (12, 12)).to(device)
        single(tokens).backward()
        recipe().step_({path: p.grad for path, p in whole.items()}, expected_state, whole)
        if data_mesh:
            tokens = shard(tokens, data_mesh, *[Shard(0)] * data_mesh.ndim).to_local()
        model(tokens).backward()
        grads = {path: p.grad for path, p in params.items()}
        if step == 1:
            updates, state = tx.update(grads, state, params)
            fx.apply_updates_(params, updates)
        else:
            tx.step_(grads, state, params)
        single.zero_grad()
        model.zero_grad()
    tolerance = 1e-8 if dtype == torch.float64 else 5e-3 if device == "cpu" else 3e-2
    assert all((whole[path] - start[path]).norm() > 0.01 for path in whole)
    assert_matches([params, state], [whole, expected_state], tolerance)
    assert_replicas_identical([params, state])


@DTYPES
@pytest.mark.parametrize("dim", [0, -1])
@on_ranks(1, 2, 3, 4, gpu=(1, 2))
def test_fsdp2_on_either_dimension_trains_as_one_process(device, dtype, dim):
    mesh = mesh_of(device)
    options = {"shard_placement_fn": lambda param: Shard(dim % param.ndim)}
    assert_trains_alike(device, dtype, lambda model: fsdp(model, mesh, **options), mesh)


@DTYPES
@pytest.mark.parametrize("style", [tensor_parallel, sequence_parallel, expert_parallel])
@on_ranks(2, 3, 4)
def test_model_parallelism_beside_plain_tensors_trains_as_one_process(device, dtype, style):
    assert_trains_alike(device, dtype, lambda model: style(model, mesh_of(device)))


@DTYPES
@on_ranks(4)
def test_hsdp_trains_as_one_process(device, dtype):
    mesh = mesh_of(device, 2, 2)
    assert_trains_alike(device, dtype, lambda model: fsdp(model, mesh), mesh)


@DTYPES
@pytest.mark.parametrize("style", [tensor_parallel, expert_parallel])
@pytest.mark.parametrize("shape", [(2, 2), (2, 1, 2), (1, 2, 2)], ids=str)
@on_ranks(4)
def test_fsdp2_and_hsdp_over_model_parallelism_train_as_one_process(device, dtype, style, shape):
    mesh = mesh_of(device, *shape)
    data, inner = mesh[mesh.mesh_dim_names[:-1]], mesh[mesh.mesh_dim_names[-1]]
    assert_trains_alike(device, dtype, lambda model: fsdp(style(model, inner), data), data)


@DTYPES
@on_ranks(2, 3, 4, gpu=(2,))
def test_ddp_with_replicated_over_trains_as_one_process(device, dtype):
    tx = fx.chain(fx.replicated_over(dist.group.WORLD), recipe())
    assert_trains_alike(device, dtype, nn.parallel.DistributedDataParallel, mesh_of(device), copy.deepcopy(tx))


@pytest.mark.parametrize("rows", [6, 5])
@on_ranks(4)
def test_uneven_strided_shards_that_fsdp2_makes_give_the_single_result(device, rows):
    mesh, layer = mesh_of(device, 2, 2), nn.Linear(4, rows, dtype=torch.float64)
    whole = {path: param.detach().clone() for path, param in layer.named_parameters()}
    fully_shard(parallelize_module(layer, mesh["b"], ColwiseParallel()), mesh=mesh["a"])
    assert_steps_match(recipe(), whole, dict(layer.named_parameters()))
