"""`fx.Optimizer` under FSDP2, on two gloo processes."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import dmuon_fx as fx
from small_net import Net, recipe, train


def fresh():
    torch.manual_seed(0)
    return Net().double()


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=mesh)
    return model


def with_optimizer(model, *markers):
    return model, fx.Optimizer(model, fx.chain(*markers, recipe(fx.warmup_cosine(0.05, 1, 9))))


def whole(model):
    return {name: param.full_tensor() for name, param in model.named_parameters()}


def as_dict(states):
    return dict(zip(("model_state_dict", "optim_state_dict"), states, strict=True))


def zero_gram(rows, cols):
    return {"gram": torch.zeros(rows, rows)}


def by_gram(batch, state, lr):
    gram = state["gram"] + batch @ batch.mT
    return -lr * gram @ batch, {"gram": gram}


def on_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    single = with_optimizer(fresh(), fx.independent())
    train(*single, range(2))
    halfway = copy.deepcopy(single)
    train(*single, range(2, 4))

    model, opt = with_optimizer(shard(fresh()))
    train(model, opt, range(2))
    dcp.save(as_dict(helpers.get_state_dict(model, opt)), checkpoint_id=folder / "saved")
    full = helpers.StateDictOptions(full_state_dict=True)
    gathered = copy.deepcopy(as_dict(helpers.get_state_dict(model, opt, options=full)))
    train(model, opt, range(2, 4))
    torch.testing.assert_close(whole(model), single[0].state_dict(), rtol=0, atol=1e-7)

    # From torch.distributed.checkpoint, and from a full state dict as the Trainer saves it.
    for options in (None, full):
        resumed = with_optimizer(shard(fresh()))
        saved = gathered if options else as_dict(helpers.get_state_dict(*resumed))
        if not options:
            dcp.load(saved, checkpoint_id=folder / "saved")
        helpers.set_state_dict(*resumed, **saved, options=options)
        train(*resumed, range(2, 4))
        torch.testing.assert_close(whole(resumed[0]), whole(model), rtol=0, atol=0)

    # As accelerate does: the optimizer comes first, and its parameters are swapped once the model is sharded.
    for (late, late_opt), start in ((with_optimizer(fresh()), 0), (halfway, 2)):
        with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
            late_opt.load_state_dict(late_opt.state_dict())
        sharded = dict(shard(late).named_parameters())
        for group in late_opt.param_groups:
            group["params"] = [sharded[name] for name in group["param_names"]]
        train(late, late_opt, range(start, 4))
        torch.testing.assert_close(whole(late), whole(model), rtol=0, atol=1e-7)

    # Its matrices would pass for vectors, and take AdamW unnoticed.
    flat = FullyShardedDataParallel(fresh(), use_orig_params=True, device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="FSDP1 has flattened"):
        with_optimizer(flat)[1].step()

    # One rank's bad entry stops both.
    opt.param_groups[0]["weight_decay"] = -1.0 if rank else 0.1
    with pytest.raises((ValueError, RuntimeError), match="weight_decay of param group 0"):
        train(model, opt, [4])

    # From torch's AdamW, on the same shards.
    model = shard(fresh())
    train(model, adamw := torch.optim.AdamW(model.parameters(), 0.01), range(2))
    fx.import_state(opt := fx.Optimizer(model, fx.adamw_update(0.01)), adamw)
    train(model, opt, [2])
    train(plain := fresh(), torch.optim.AdamW(plain.parameters(), 0.01), range(3))
    torch.testing.assert_close(whole(model), plain.state_dict(), rtol=0, atol=1e-10)

    # State that lives with each matrix's owner, from shards to one process and back.
    tx = fx.partition({"muon": fx.matrixwise(by_gram, state=zero_gram, lr=0.1), "adamw": fx.freeze()}, fx.muon_labels)
    opt, plain_opt = fx.Optimizer(model := shard(fresh()), tx), fx.Optimizer(plain := fresh(), tx)
    for each in ((model, opt), (plain, plain_opt)):
        train(*each, range(2))
    dcp.save({"optimizer": helpers.get_optimizer_state_dict(model, opt)}, checkpoint_id=folder / "owned")
    sources = plain_opt.state_dict(), opt.state_dict(), fx.read_checkpoint(folder / "owned", "optimizer", model)
    for seed, source in enumerate(sources):
        copies = shard(fresh()), copy.deepcopy((plain, plain_opt))
        copies[0].load_state_dict(model.state_dict())
        (loaded := fx.Optimizer(copies[0], tx)).load_state_dict(source)
        train(copies[0], loaded, [seed])
        train(*copies[1], [seed])
        torch.testing.assert_close(whole(copies[0]), copies[1][0].state_dict(), rtol=0, atol=1e-7)

    # A DDP module says that its replicas are alike, and ZeroRedundancyOptimizer would hide that.
    train(ddp := DDP(fresh()), with_optimizer(ddp)[1], range(4))
    torch.testing.assert_close(ddp.module.state_dict(), single[0].state_dict(), rtol=0, atol=1e-7)
    with pytest.raises(TypeError, match=r"ZeroRedundancyOptimizer.*replicated_over"):
        ZeroRedundancyOptimizer(ddp.parameters(), fx.Optimizer, tx=recipe(), lr=0.1)
    dist.destroy_process_group()


@pytest.mark.slow
def test_fsdp2_matches_one_process_and_resumes_from_checkpoints_and_late_sharding(tmp_path):
    torch.multiprocessing.spawn(on_rank, (tmp_path,), nprocs=2)
