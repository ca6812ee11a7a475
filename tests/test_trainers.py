"""The transformers Trainer, accelerate and Lightning, run for real and resumed bit for bit."""

import pytest
import torch

import dmuon_fx as fx

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])

TOKENS = torch.randint(20, (4, 8), generator=torch.Generator().manual_seed(0)).repeat(12, 1)
STEPS = 6


def language_model(dtype):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


def optimizer_for(model):
    return fx.Optimizer(model.named_parameters(), fx.chain(fx.segment_clip(1.0), fx.muon(0.02, weight_decay=0.1)))


def one_cycle(opt):
    return torch.optim.lr_scheduler.OneCycleLR(opt, 0.03, total_steps=STEPS + 1)


def loss_of(model, tokens):
    return model(tokens, labels=tokens).loss


def check(dtype, unbroken, resumed):
    (model, opt), (other, other_opt) = unbroken, resumed
    assert loss_of(model.cpu(), TOKENS) < loss_of(language_model(dtype), TOKENS) - 0.2
    assert opt.chain_state["count"] == STEPS
    torch.testing.assert_close(other.cpu().state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(other_opt.chain_state, opt.chain_state, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    accelerate = pytest.importorskip("accelerate")
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def test_the_transformers_trainer_resumes_exactly(tmp_path, dtype):
    transformers = pytest.importorskip("transformers")

    def run(checkpoint):
        model = language_model(dtype)
        opt = optimizer_for(model)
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
        transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(opt, None)).train(checkpoint)
        return model, opt

    check(dtype, run(None), run(str(tmp_path / "checkpoint-3")))


def test_accelerate_resumes_exactly(tmp_path, dtype):
    accelerate = pytest.importorskip("accelerate")

    def run(resume):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = language_model(dtype)
        inner = optimizer_for(model)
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
        return model, inner

    check(dtype, run(False), run(True))


def test_lightning_resumes_exactly(tmp_path, dtype):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = language_model(dtype)

        def training_step(self, tokens):
            return loss_of(self.model, tokens)

        def configure_optimizers(self):
            opt = optimizer_for(self)
            return [opt], [{"scheduler": one_cycle(opt), "interval": "step"}]

    def run(epochs, checkpoint=None):
        module = Module()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", accumulate_grad_batches=2, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(TOKENS[:18], batch_size=3), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.model, module.optimizers()

    run(1)
    check(dtype, run(2), run(2, tmp_path / "1.ckpt"))
