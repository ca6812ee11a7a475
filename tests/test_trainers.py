"""The transformers Trainer, accelerate and Lightning, run for real and resumed bit for bit."""

import pytest
import torch

import dmuon_fx as fx

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])

TOKENS = torch.randint(20, (4, 8), generator=torch.Generator().manual_seed(0)).repeat(12, 1)
STEPS = 6
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def language_model(dtype):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


TX = fx.chain(fx.segment_clip(1.0), fx.muon(0.02, weight_decay=0.1))


def one_cycle(opt):
    return torch.optim.lr_scheduler.OneCycleLR(opt, 0.03, total_steps=STEPS + 1)


def loss_of(model, tokens):
    return model(tokens, labels=tokens).loss


def check(dtype, unbroken, resumed):
    (model, opt), (other, other_opt) = unbroken, resumed
    assert loss_of(model.cpu(), TOKENS) < loss_of(language_model(dtype), TOKENS) - 0.2
    assert fx.chain_state(opt)["count"] == STEPS
    torch.testing.assert_close(other.cpu().state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(fx.chain_state(other_opt), fx.chain_state(opt), rtol=0, atol=0)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    accelerate = pytest.importorskip("accelerate")
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


@both_dtypes
def test_the_transformers_trainer_resumes_exactly(tmp_path, dtype):
    transformers = pytest.importorskip("transformers")

    def run(checkpoint):
        model = language_model(dtype)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=STEPS,
            warmup_steps=1,
            save_steps=3,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            use_cpu=True,
            report_to="none",
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        if checkpoint:
            given = {"optimizers": (fx.Optimizer(model, TX), None)}
        else:
            given = {"optimizer_cls_and_kwargs": (fx.Optimizer, {"params": model, "tx": TX})}
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, **given)
        trainer.train(checkpoint)
        return model, trainer.optimizer

    check(dtype, run(None), run(str(tmp_path / "checkpoint-3")))


@both_dtypes
def test_accelerate_resumes_exactly(tmp_path, dtype):
    accelerate = pytest.importorskip("accelerate")

    def run(resume):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = language_model(dtype)
        inner = fx.Optimizer(model, TX)
        model, opt, scheduler = accelerator.prepare(model, inner, one_cycle(inner))
        if resume:
            accelerator.load_state(tmp_path)
        for index in range(STEPS * resume, 2 * STEPS):
            if index == STEPS and not resume:
                accelerator.save_state(tmp_path)
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, TOKENS[3 * index : 3 * index + 3]))
                opt.step()
                scheduler.step()
                opt.zero_grad()
        return model, opt

    check(dtype, run(False), run(True))


@both_dtypes
def test_lightning_resumes_exactly(tmp_path, dtype):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = language_model(dtype)

        def training_step(self, tokens):
            return loss_of(self.model, tokens)

        def configure_optimizers(self):
            opt = fx.Optimizer(self, TX)
            return [opt], [{"scheduler": one_cycle(opt), "interval": "step"}]

    def run(epochs, checkpoint=None):
        module = Module()
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", accumulate_grad_batches=2, **QUIET)
        trainer.fit(module, torch.utils.data.DataLoader(TOKENS[:18], batch_size=3), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.model, module.optimizers()

    run(1)
    check(dtype, run(2), run(2, tmp_path / "1.ckpt"))


def test_lightnings_callbacks_add_unnamed_groups_monitor_them_and_resume(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.backbone = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 6))
            self.head = torch.nn.Linear(6, 2)

        def on_train_start(self):
            self.backbone.requires_grad_(self.current_epoch > 1)  # on a resume, the callback only freezes it

        def training_step(self, tokens):
            return self.head(self.backbone(tokens / 20)).square().mean()

        def configure_optimizers(self):
            return fx.Optimizer((p for p in self.parameters() if p.requires_grad), TX, model=self)

    def run(epochs, checkpoint=None):
        module, monitor = Module(), lightning.callbacks.LearningRateMonitor("step")
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            log_every_n_steps=1,
            callbacks=[
                lightning.callbacks.BackboneFinetuning(1, lambda epoch: 1.0, backbone_initial_lr=0.002),
                monitor,
            ],
            **QUIET | {"logger": lightning.loggers.CSVLogger(tmp_path)},
        )
        trainer.fit(module, torch.utils.data.DataLoader(TOKENS[:6], batch_size=3), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module, monitor

    (unbroken, monitor), _ = run(3), run(2)
    rates = {name.removeprefix("lr-Optimizer/"): values[-1] for name, values in monitor.lrs.items() if values}
    assert {"adamw": 0.02, "muon": 0.002, "adamw-2": 0.002}.items() <= rates.items()
    assert not torch.equal(unbroken.backbone[2].weight, Module().backbone[2].weight)
    resumed, _ = run(3, tmp_path / "2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
