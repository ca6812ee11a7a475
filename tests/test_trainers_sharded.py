"""The trainers' FSDP2 modes on two gloo processes: each equals one process, and resumes bit for bit."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import dmuon_fx as fx
from saved_run import whole
from test_trainers import QUIET, STEPS, TOKENS, TX, language_model, loss_of

accelerate, lightning, transformers = map(pytest.importorskip, ("accelerate", "lightning.pytorch", "transformers"))

# Every batch is the same on every rank, so the mean gradient is one process's.
ROWS = TOKENS[:1].repeat(4 * STEPS, 1)


def sharded_weights(model, opt):
    assert all(isinstance(param, DTensor) for param in model.parameters())
    assert fx.chain_state(opt)["count"] == STEPS
    return whole(model)


def fsdp_on_the_cpu():
    """accelerate turns FSDP on only for GPUs and the like. All that follows that choice is its own code."""
    init = accelerate.state.AcceleratorState.__init__

    def choose_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        init(self, *args, **kwargs)
        if fsdp_plugin:
            self.fsdp_plugin, self.distributed_type = fsdp_plugin, accelerate.DistributedType.FSDP
            accelerate.PartialState._shared_state["distributed_type"] = self.distributed_type

    accelerate.state.AcceleratorState._reset_state(True)
    return mock.patch.object(accelerate.state.AcceleratorState, "__init__", choose_fsdp)


def with_trainer(folder, is_sharded, resume):
    model = language_model(torch.float32)
    kind = "SHARDED_STATE_DICT" if is_sharded else "FULL_STATE_DICT"
    with fsdp_on_the_cpu():
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            save_steps=STEPS // 2,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            per_device_train_batch_size=2,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
            fsdp=True,
            fsdp_config={"version": 2, "state_dict_type": kind},
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in ROWS],
            optimizer_cls_and_kwargs=(fx.Optimizer, {"params": model, "tx": TX}),
        )
        trainer.train(str(folder / f"checkpoint-{STEPS // 2}") if resume else None)
    return sharded_weights(model, trainer.optimizer)


def with_accelerate(folder, is_sharded, resume):
    model = language_model(torch.float32)
    kind = "SHARDED_STATE_DICT" if is_sharded else "FULL_STATE_DICT"
    with fsdp_on_the_cpu():
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
        accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin)
        model, opt = accelerator.prepare(model, fx.Optimizer(model, TX))
        if resume:
            accelerator.load_state(folder)
        for step in range(STEPS // 2 * resume, STEPS):
            if step == STEPS // 2 and not resume:
                accelerator.save_state(folder)
                dist.barrier()
            accelerator.backward(loss_of(model, ROWS[:2]))
            opt.step()
            opt.zero_grad()
    return sharded_weights(model, opt)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = language_model(torch.float32)

    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        return loss_of(self.model, tokens)

    def configure_optimizers(self):
        return fx.Optimizer(self, TX)


def with_lightning(folder, is_sharded, resume):
    def fit(epochs, checkpoint=None):
        strategy = lightning.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=is_sharded)
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", devices=2, strategy=strategy, **QUIET)
        trainer.fit(Module(), torch.utils.data.DataLoader(ROWS[: 2 * STEPS], batch_size=2), ckpt_path=checkpoint)
        return trainer

    if resume:
        fit(1).save_checkpoint(folder / "half.ckpt")
    trainer = fit(2, folder / "half.ckpt" if resume else None)
    return sharded_weights(trainer.lightning_module.model, trainer.optimizers[0])


def on_rank(rank, folder, expected):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # read, but the group below is the one used
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for run in (with_lightning, with_accelerate, with_trainer):
        for is_sharded in (True, False):
            (own := folder / f"{run.__name__}-{is_sharded}").mkdir(exist_ok=True)
            unbroken, resumed = (run(own, is_sharded, resume) for resume in (False, True))
            torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0, msg=f"{own.name} does not resume")
            torch.testing.assert_close(unbroken, expected, rtol=0, atol=2e-3)
    dist.destroy_process_group()


@pytest.mark.slow
def test_the_trainers_fsdp2_modes_match_one_process_and_resume(tmp_path):
    model = language_model(torch.float32)
    opt = fx.Optimizer(model, TX)
    for _ in range(STEPS):
        opt.zero_grad()
        loss_of(model, ROWS[:2]).backward()
        opt.step()
    torch.multiprocessing.spawn(on_rank, (tmp_path, model.state_dict()), nprocs=2)
