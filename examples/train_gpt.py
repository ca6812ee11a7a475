"""Train a byte-level GPT on a text file with `chain(segment_clip, muon)`, and print its validation loss."""

import argparse
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import dmuon_fx as fx

HEAD_SIZE = 32
DEFAULTS = {
    "cpu": {"width": 128, "layers": 3, "context": 64, "batch": 24, "steps": 400, "lr": 6e-3},
    "cuda": {"width": 512, "layers": 6, "context": 256, "batch": 48, "steps": 600, "lr": 2e-3},
}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = F.rms_norm(x, x.shape[-1:])
        q, k, v = (linear(y).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.rms_norm(x, x.shape[-1:]))))


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.token_embedding, self.position_embedding = nn.Embedding(256, width), nn.Embedding(context, width)
        for embedding in (self.token_embedding, self.position_embedding):
            nn.init.normal_(embedding.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.lm_head = nn.Linear(width, 256)

    def forward(self, rows: Tensor) -> Tensor:
        """The mean loss, in nats, of predicting each byte of `[batch, context + 1]` from those before it."""
        tokens = rows.long()
        with torch.autocast("cuda", torch.bfloat16, enabled=rows.is_cuda):
            x = self.blocks(self.token_embedding(tokens[:, :-1]) + self.position_embedding.weight)
            logits = self.lm_head(F.rms_norm(x, x.shape[-1:]))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def load_rows(path: Path | None, context: int) -> tuple[Tensor, Tensor]:
    """Training and validation rows of `context + 1` bytes. One row in twenty is held out."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    files = [path] if path else sorted([*stdlib.glob("*.py"), *stdlib.glob("*/*.py")])
    text = b"".join(file.read_bytes() for file in files if path or file.parent.name not in ("site-packages", "test"))
    if len(text) < 20 * (context + 1):
        raise SystemExit(f"The text has {len(text)} bytes, and a context of {context} needs {20 * (context + 1)}.")
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, context + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[len(rows) // 20 :], rows[: len(rows) // 20]


def make_transform(args: argparse.Namespace) -> fx.Transform:
    def lr(step: Tensor) -> Tensor:
        """Warm up for a twentieth of the run, hold, and decay to zero over its second half."""
        return args.lr * torch.minimum(20 * (step + 1) / args.steps, 2 * (1 - step / args.steps)).clamp(max=1)

    if args.optimizer == "muon":
        optimizer = fx.muon(lr, weight_decay=0.1, betas=(0.9, 0.95), schedule=getattr(fx, args.schedule))
    else:
        optimizer = fx.adamw_update(lr, weight_decay=0.1, betas=(0.9, 0.95), decay_vectors=False)
    return fx.chain(fx.segment_clip(1.0), optimizer)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's standard library")
    parser.add_argument("--optimizer", choices=["muon", "adamw"], default="muon")
    parser.add_argument("--schedule", choices=["HALLEY", "POLAR_EXPRESS", "YOU", "JORDAN"], default="HALLEY")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=list(DEFAULTS), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quiet", action="store_true", help="print nothing")
    for name, on_cpu in DEFAULTS["cpu"].items():
        parser.add_argument(f"--{name}", type=type(on_cpu), help=f"default: {on_cpu} (GPU: {DEFAULTS['cuda'][name]})")
    parser.set_defaults(**DEFAULTS[parser.parse_args(argv).device])
    args = parser.parse_args(argv)
    if args.text and not args.text.is_file():
        parser.error(f"there is no file {args.text}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if not all(getattr(args, name) > 0 for name in DEFAULTS["cpu"]) or args.width % HEAD_SIZE:
        parser.error(f"sizes, --steps and --lr must be positive, and --width a multiple of {HEAD_SIZE}")
    return args


def main(argv: Sequence[str] | None = None) -> float:
    args = parse(argv)
    train, validation = (rows.to(args.device) for rows in load_rows(args.text, args.context))
    torch.manual_seed(args.seed)
    model = GPT(args.width, args.layers, args.context).to(args.device)
    params = dict(model.named_parameters())
    tx = make_transform(args)
    state = tx.init(params)

    if not args.quiet:
        print(f"{sum(p.numel() for p in params.values()):,} parameters; backend {fx.backend(args.device)}")
    progress = trange(args.steps, desc=args.optimizer, disable=args.quiet)
    for step in progress:
        loss = model(train[torch.randint(len(train), (args.batch,), device=args.device)])
        grads = dict(zip(params, torch.autograd.grad(loss, list(params.values())), strict=True))
        tx.step_(grads, state, params)
        if step % 20 == 0:  # reading the loss waits for the device
            progress.set_postfix(loss=f"{loss.item():.3f}")

    with torch.no_grad():
        result = torch.stack([model(rows) for rows in validation.split(args.batch)[:50]]).mean().item()
    if not args.quiet:
        print(f"validation loss: {result:.4f} nats a byte")
    return result


if __name__ == "__main__":
    main()
