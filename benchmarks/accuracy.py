"""Rounding error and largest singular value of `orthogonalize` on hard matrices, beside plain bf16 Newton-Schulz.

Each error is relative, in the Frobenius norm, to the schedule's own result in float64.
"""

import argparse
import math
from collections.abc import Iterator

import torch
from torch import Tensor

import dmuon_fx as fx
from examples.train_gpt import GPT, load_rows

from .measure import print_table

SIZES = ["1x1", "7x3", "32x512", "200x130", "512x2048", "800x641", "810x3000", "4096x1024"]
SIZES += ["4096x14336", "1024x131072", "8192x8192"]


def hard_matrices(rows: int, cols: int, device: str) -> Iterator[tuple[str, Tensor]]:
    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    rank = min(rows, cols)
    left, right = (torch.linalg.qr(noise(side, rank)).Q for side in (rows, cols))
    k = torch.arange(1.0, rank + 1, device=device)
    spectra = {f"power {power}": k**power for power in (-0.5, -1, -2)}
    spectra |= {f"spike over {floor}": torch.where(k == 1, 1.0, floor) for floor in (2e-3, 1.2e-3)}
    spectra |= {"geometric": 1e-6 ** ((k - 1) / rank), "rank 1": (k <= 1).float(), "rank 8": (k <= 8).float()}
    for name, spectrum in spectra.items():
        yield name, left * spectrum @ right.T
    yield "gaussian", noise(rows, cols)
    yield "constant", torch.ones(rows, cols, device=device)
    yield "outlier rows", left * k**-0.7 @ right.T * (2 * noise(rows, 1)).exp()
    yield "one large row", noise(rows, cols) * torch.where(torch.arange(rows, device=device) == 0, 1.0, 1e-3)[:, None]
    signs = noise(rows, 3).sign() @ noise(3, cols).sign()
    yield "signs with noise", signs / signs.norm() + 2e-3 * noise(rows, cols) / max(rows, cols) ** 0.5
    yield "spike with noise", left[:, :1] @ right[:, :1].T + 3e-3 * noise(rows, cols) / max(rows, cols) ** 0.5
    yield "constant with noise", (rows * cols) ** -0.5 + 2e-3 * noise(rows, cols) / max(rows, cols) ** 0.5


def trained_momenta(device: str) -> Iterator[tuple[str, Tensor]]:
    """The momentum of each matrix in the example GPT, early in training, when it is at its most spiked, and later."""
    rows = load_rows(None, 128)[0].to(device)
    model = GPT(width=512, layers=2, context=128).to(device)
    params, tx = dict(model.named_parameters()), fx.muon(2e-3)
    state = tx.init(params)
    for step, batch in enumerate(rows.split(32)[:101]):
        tx.step_(dict(zip(params, torch.autograd.grad(model(batch), [*params.values()]), strict=True)), state, params)
        if step in (0, 10, 100):
            yield from ((f"step {step}", moment.clone()) for moment in state["momentum"]["m"].values())


def bf16_newton_schulz(x: Tensor) -> Tensor:
    x = (x / x.norm()).bfloat16()
    for a, b, c in fx.POLAR_EXPRESS.quintics:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def largest_singular_value(x: Tensor) -> float:
    """From above, to within 0.01%: the Frobenius norm of a high power of the Gram matrix."""
    gram, log = x.float() @ x.float().T, 0.0
    for power in range(15):
        norm = gram.norm()
        log += norm.log().item() / 2 ** (power + 1)
        gram = gram / norm @ (gram / norm)
    return math.exp(log)


def judge(x: Tensor) -> list[float]:
    """HALLEY's error and largest singular value, POLAR_EXPRESS's error, and bf16's."""
    wide = (lambda y: y.T) if x.shape[0] > x.shape[1] else (lambda y: y)
    halley, express = (fx.orthogonalize(x, schedule=s) for s in (fx.HALLEY, fx.POLAR_EXPRESS))
    exact = [wide(fx.orthogonalize(x.double(), schedule=s)) for s in (fx.HALLEY, fx.POLAR_EXPRESS)]
    results = [(wide(halley), exact[0]), (wide(express), exact[1]), (bf16_newton_schulz(wide(x)), exact[1])]
    errors = [((result - truth).norm() / truth.norm()).item() for result, truth in results]
    return [errors[0], largest_singular_value(wide(halley)), *errors[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=[*SIZES, "momentum"])
    parser.add_argument("--each", action="store_true", help="a row for each matrix, not the worst of each size")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.manual_seed(0)
    rows = []
    for size in args.sizes:
        trained = size == "momentum"
        inputs = trained_momenta(args.device) if trained else hard_matrices(*map(int, size.split("x")), args.device)
        results = [(name, judge(x)) for name, x in inputs]
        if args.each:
            rows += [[f"{size}, {name}", *(f"{value:.4f}" for value in values)] for name, values in results]
            continue
        worst = [max(column) for column in zip(*(values for _, values in results), strict=True)]
        ratio = max(values[0] / values[3] for name, values in results if name != "constant")
        constant = dict(results).get("constant", [math.nan])[0]
        rows.append([size, *(f"{value:.3f}" for value in (*worst, ratio, constant))])
    header = ["input", "HALLEY error", "largest value", "POLAR_EXPRESS error", "bf16 error"]
    print_table(header + ([] if args.each else ["HALLEY / bf16", "HALLEY, constant"]), rows)


if __name__ == "__main__":
    main()
