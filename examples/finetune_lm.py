"""Fine-tune a pretrained language model with Muon and the transformers Trainer.

python examples/finetune_lm.py [--model NAME_OR_FOLDER] [--text FILE] [--output FOLDER]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import dmuon_fx as fx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(argparse.__file__), help="default: Python's argparse.py")
    parser.add_argument("--output", help="a folder to save the model in")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    args = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(tokens) < 10 * args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens. Give it {10 * args.length}, or a smaller --length.")
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]
    held_out = min(len(rows) // 10, 32)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    tx = fx.chain(fx.segment_clip(1.0), fx.muon(args.lr, weight_decay=0.01))

    with tempfile.TemporaryDirectory() as scratch:
        trainer = Trainer(
            model,
            TrainingArguments(
                scratch,
                max_steps=args.steps,
                warmup_steps=args.steps // 10,
                per_device_train_batch_size=args.batch,
                max_grad_norm=0,  # the chain clips
                logging_steps=5,
                save_strategy="no",
                report_to="none",
                dataloader_pin_memory=False,
            ),
            train_dataset=rows[:-held_out],
            eval_dataset=rows[-held_out:],
            # Unlike optimizers=, this works under FSDP too. The Trainer attaches its own scheduler.
            optimizer_cls_and_kwargs=(fx.Optimizer, {"params": model, "tx": tx}),
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
        if args.output:
            trainer.save_model(args.output)
            tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
