"""The symmetric product beside quack's, in useful TFLOP/s (n²m a matrix). Needs an SM90 GPU and `quack-kernels`."""

import os
import statistics
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from quack.gemm_interface import gemm_symmetric
from triton.testing import do_bench

import dmuon_fx as fx
from dmuon_fx.kernels.syrk.product import TILE, MatrixBatch, Product, Region
from dmuon_fx.kernels.syrk.tiling import lower_triangle
from dmuon_fx.kernels.syrk.triton_products import TritonKernels
from dmuon_fx.runtime.dispatch import kernels_for

from .measure import Work, print_table

# Batch, short side, long side.
GRAMS = [(64, 512, 2048), (48, 768, 3072), (84, 1024, 3072), (48, 2048, 8192), (12, 4096, 14336), (2, 8192, 28672)]


def graphed(work: Work) -> Callable[[], None]:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def rates(batch: int, short: int, long: int) -> list[float]:
    """Of quack, CuTe, Triton, and Triton as for SM80. A square product has an addend, as in a Newton-Schulz step."""
    x = MatrixBatch(Region(0), 0, batch, short, long)
    out = MatrixBatch(x.region, batch * x.matrix_bytes, batch, short, short)
    arena = torch.empty(out.start + batch * out.matrix_bytes, dtype=torch.uint8, device="cuda")
    values, square = x.tensor(arena).normal_(std=long**-0.5), short == long
    if square:
        values.copy_(values + values.mT)
    tiles, addends = lower_triangle(short, TILE, long), ((0.5, x),) * square
    product = Product(x, x, out, tiles, addends=addends, lower=True, mirror=True)
    contenders = [partial(gemm_symmetric, values, values.mT, C=values if square else None, beta=0.5)]
    expected = contenders[0]()
    with fx.use_backend("cute"):
        cute = kernels_for(arena.device)
    sm80 = TritonKernels(arena.device, "sm80")
    for kernels in (cute, TritonKernels(arena.device), sm80):
        contenders.append(kernels.product(product)(arena).run)
        out.tensor(arena).fill_(torch.nan)
        with mock.patch.dict(os.environ, {"DISABLE_MMA_V3": "1"} if kernels is sm80 else {}):  # mma.sync, not wgmma
            contenders[-1]()
        torch.testing.assert_close(out.tensor(arena), expected, atol=4e-3, rtol=4e-3)
    replays = [graphed(contender) for contender in contenders]
    # The clock speed follows the recent load, so turns go back and forth, each after a warm-up of its own.
    times: list[list[float]] = [[] for _ in replays]
    for i in (0, 1, 2, 3, 3, 2, 1, 0, 1, 0, 0, 1):
        times[i].append(do_bench(replays[i], warmup=60, rep=90, return_mode="mean"))
    return [batch * short * short * long / statistics.mean(turns) / 1e9 for turns in times]


def main() -> None:
    rows = []
    for batch, short, long in [*GRAMS, *((batch, short, short) for batch, short, _ in GRAMS)]:
        quack, cute, *triton = rates(batch, short, long)
        rows.append([f"{batch} × {short} × {long}", *map(round, (quack, cute, *triton)), cute / quack])
    rows.append(["geometric mean", "", "", "", "", statistics.geometric_mean(row[-1] for row in rows)])
    print_table(["batch × n × m", "quack", "CuTe", "Triton", "Triton, SM80 variant", "CuTe / quack"], rows)


if __name__ == "__main__":
    main()
