"""The SM90 backend: products and block factors as calls of the CuTe kernels."""

import struct
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from ...calls import CubinCall, Launch, in_thread
from ...driver import Argument, Cubin, TensorMap
from ..product import DITHER_STEPS, TILE, BlockFactor, MatrixBatch, Product
from ..triton_products import TritonKernels
from .cubins import Source, load_or_compile
from .interface import (
    CLUSTER,
    FACTOR_GRID,
    FACTOR_SIZE,
    FORMS,
    HALF_STAGE,
    SHARED_BYTES,
    SYRK_THREADS,
    TMA_TILE,
    ClusterTile,
    Form,
    Options,
)
from .scheduler import usable_clusters, work_table

SYRK = Source("syrk", "HopperSyrk", DITHER_STEPS)
BLOCK_FACTOR = Source("block_factor", "HopperBlockFactor")

_cubins: dict[Source, Future[Cubin]] = {}


def _start_compiling(source: Source) -> Future[Cubin]:
    """Tries again after a failure, such as a Ctrl-C that reached the compiler."""
    future = _cubins.get(source)
    if future is None or (future.done() and future.exception()):
        future = _cubins[source] = in_thread(lambda: Cubin.of(*load_or_compile(source)))
    return future


def _cubin(source: Source) -> Cubin:
    return _start_compiling(source).result()


class HopperKernels(TritonKernels):
    """Squares of a single tile or less stay with Triton, whose tiles can shrink to fit them."""

    name = "cute"
    probe_size = FACTOR_SIZE

    def __init__(self, device: torch.device) -> None:
        _start_compiling(SYRK)  # on a cold start, everything else compiles in its shadow
        _start_compiling(BLOCK_FACTOR)
        super().__init__(device)

    def product(self, product: Product, spare: float = 0.0) -> Launch:
        p = product
        if min(p.a.rows, p.a.cols) <= TILE:
            return super().product(p)
        processors = torch.cuda.get_device_properties(self.device).multi_processor_count
        table = work_table(p, usable_clusters(p, processors, spare))
        clusters, turns, _ = table.shape
        work = torch.from_numpy(table).to(self.device)
        options = _options(p, widest=int(table[..., ClusterTile._fields.index("width")].max()))
        addends = (x for _, x in p.padded_addends)
        operands = (p.a, p.a_low or p.a, p.b, p.b_low or p.b, p.out, p.out_low or p.out, *addends)

        def launch(arena: Tensor) -> CubinCall:
            arguments: list[Argument] = [_tensor_map(x, arena) for x in operands]
            arguments += [work, struct.pack("i", turns), p.factor_tensor(arena), *_strided(p.a_low or p.a, arena)]
            grid = (CLUSTER * clusters,)
            return CubinCall(partial(_cubin, SYRK), arguments + options, grid, SYRK_THREADS, SHARED_BYTES, CLUSTER)

        return launch

    def block_factor(self, factor: BlockFactor) -> Launch:
        if factor.size != FACTOR_SIZE:
            return super().block_factor(factor)

        def launch(arena: Tensor) -> CubinCall:
            arguments = [argument for x in factor.operands for argument in _strided(x, arena)]
            arguments += [struct.pack("i", factor.corner), struct.pack("f", factor.gain)]
            return CubinCall(partial(_cubin, BLOCK_FACTOR), arguments, (factor.out.batch,), FACTOR_GRID**2)

        return launch


def _tensor_map(x: MatrixBatch, arena: Tensor) -> TensorMap:
    shape, strides = (x.batch, x.rows, x.cols), (x.rows * x.cols, x.cols, 1)
    return TensorMap(arena.data_ptr() + x.offset, torch.float16, shape, strides, (1, TMA_TILE, TMA_TILE), 128)


def _strided(x: MatrixBatch, arena: Tensor) -> list[Argument]:
    """Its address, and its strides by matrix and by row."""
    address = arena.data_ptr() + x.offset
    return [struct.pack("Q", address), struct.pack("q", x.rows * x.cols), struct.pack("i", x.cols)]


def _options(p: Product, widest: int) -> list[Argument]:
    split, transposed_operands = p.b_low is not None, p.a.transposed + p.b.transposed
    assert p.b.transposed >= p.a.transposed and Form(split, transposed_operands, widest) in FORMS
    weights = [weight for weight, _ in p.padded_addends]
    options = Options(
        scale=p.scale,
        shift=p.shift,
        a_low_weight=p.a_low_weight,
        weight_0=weights[0],
        weight_1=weights[1],
        weight_2=weights[2],
        weight_3=weights[3],
        addends=len(p.addends),
        factor_power=p.factor_power,
        split=split,
        low_diagonal=p.a_low is not None and not split,
        flush_steps=(p.flush_every or 1 << 30) // TMA_TILE,
        keeps_low=p.out_low is not None,
        low_band=p.low_band,
        transposed=p.out.transposed,
        mirror=p.mirror,
        dither=p.dither,
        transposed_operands=transposed_operands,
        stage_tiles=2 * HALF_STAGE if split else max(2 + widest, HALF_STAGE),
    )
    kinds = Options.__annotations__.values()
    return [struct.pack("f" if kind is float else "i", x) for kind, x in zip(kinds, options, strict=True)]
