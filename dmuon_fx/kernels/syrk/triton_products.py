"""Launches of the Triton SYRK and block factor, for NVIDIA SM80 and newer and for AMD gfx942 and gfx950."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...devices import architecture_of, nvidia_capability
from ..launch import Launch, TritonCall
from .product import TILE, BlockFactor, MatrixBatch, Product, Region, SplitKSum
from .tiling import work_list
from .triton_cholesky import PANEL, triton_block_factor
from .triton_syrk import UNIT, triton_split_k_sum, triton_syrk

_UNIT_BYTES = 2 * UNIT.value
_WIDE_FROM = 1024  # a wide tile has its SM to itself, so a shallow one waits too long for its first loads
_SUM_BLOCK = 256
_NEVER = 1 << 24
# The kernels write out their fused multiply-adds, and so round alike whatever Triton's default is.
_OPTIONS = {"enable_fp_fusion": False}


class Pipeline(NamedTuple):
    warps: int
    stages: int
    depth: int = 64


class Tuning(NamedTuple):
    """How a kind of GPU runs the SYRK."""

    tma: bool
    plain: Pipeline
    flushed: Pipeline
    """Such a sum needs twice the registers."""
    wide: Pipeline | None = None
    """For a deep `QX`, in tiles of 128 × 256, which take a quarter less from L2."""


def tuning_for(architecture: str) -> Tuning:
    capability = nvidia_capability(architecture)
    if architecture == "cpu":  # the interpreter's time goes by the number of steps
        return Tuning(False, Pipeline(4, 1, TILE), Pipeline(4, 1, TILE))
    if not capability:  # gfx942 has 64 KiB of shared memory
        return Tuning(False, Pipeline(4, 2), Pipeline(4, 2))
    if capability < 90:  # four warps would spill at a depth of 64
        return Tuning(False, Pipeline(4, 4, 32), Pipeline(8, 3))
    if capability == 90:  # two plain programs fit on an SM, so one's epilogue hides under the other's mainloop
        return Tuning(True, Pipeline(4, 3), Pipeline(8, 3, TILE), Pipeline(8, 4))
    return Tuning(True, Pipeline(8, 3), Pipeline(8, 3))  # SM120 has 99 KiB


class TritonKernels:
    """Tuned for the device's own architecture, unless another is named."""

    name = "triton"
    probe_size = 32

    def __init__(self, device: torch.device, architecture: str | None = None) -> None:
        self.device = device
        self.tuning = tuning_for(architecture or architecture_of(device))

    def probe(self) -> None:
        x = MatrixBatch(Region(0), 0, 1, self.probe_size, self.probe_size)
        arena = torch.ones(x.matrix_bytes, dtype=torch.uint8, device=self.device)
        with torch.cuda.device_of(arena):
            self.block_factor(BlockFactor(x, x, x, x, 0, self.probe_size, 1.0))(arena).run()

    def product(self, product: Product, spare: float = 0.0) -> Launch:
        p, pipeline = self._tuned(product)
        work = torch.from_numpy(work_list(p)).to(self.device)
        rows, cols = p.tile_shape
        depth, split = min(pipeline.depth, rows), p.b_low is not None
        weights, addends = zip(*p.padded_addends, strict=True)
        low_steps = rows // depth if p.a_low and not split else 0
        flush_steps = (p.flush_every or _NEVER) // depth * (3 if split else 1)
        flags = (split, low_steps, flush_steps, p.out_low is not None, p.low_band, p.out.transposed, p.mirror, p.dither)
        tma = self.tuning.tma and rows == TILE  # small tiles gain nothing from it
        tiles = ((p.a, rows, depth), (p.b, cols, depth), (p.out, rows, cols))

        def launch(arena: Tensor) -> TritonCall:
            halves = arena.view(torch.float16)
            parts = (p.a, p.a_low or p.a, p.b, p.b_low or p.b, p.out, p.out_low or p.out)
            return TritonCall(
                triton_syrk,
                (len(work),),
                work,
                halves,
                p.factor_tensor(arena),
                *(_descriptor(halves, *tile) if tma else None for tile in tiles),
                *(x.offset // _UNIT_BYTES for x in parts),
                tuple(16 * x.offset // _UNIT_BYTES for x in addends),
                *(x.matrix_bytes // _UNIT_BYTES for x in (p.a, p.b, p.out)),
                *(x.cols for x in (p.a, p.b, p.out)),
                tuple(map(float, weights)),
                *map(float, (p.scale, p.shift, p.a_low_weight)),
                *map(int, (p.factor_power, len(p.addends), *flags)),
                *(rows, cols, depth, p.a.transposed, p.b.transposed, p.flushes),
                num_warps=pipeline.warps if rows == TILE else 4,
                num_stages=pipeline.stages,
                **_OPTIONS,
            )

        return launch

    def _tuned(self, p: Product) -> tuple[Product, Pipeline]:
        if p.flushes:
            return p, self.tuning.flushed
        cols = p.tiles[:, 1]
        if self.tuning.wide and p.applies and p.a.rows >= _WIDE_FROM and cols.max() % (2 * TILE):
            return replace(p, tiles=p.tiles[cols % (2 * TILE) == 0], tile_shape=(TILE, 2 * TILE)), self.tuning.wide
        return p, self.tuning.plain

    def block_factor(self, factor: BlockFactor) -> Launch:
        numbers = (factor.out.rows, factor.corner // factor.size, factor.gain, factor.size)
        warps = factor.size // PANEL.value  # so that a pivot block is eliminated within a warp

        def launch(arena: Tensor) -> TritonCall:
            tensors = (x.tensor(arena) for x in factor.operands)
            return TritonCall(triton_block_factor, (factor.out.batch,), *tensors, *numbers, num_warps=warps, **_OPTIONS)

        return launch

    def split_k_sum(self, step: SplitKSum) -> Launch:
        out = step.out
        grid = (out.rows**2 // _SUM_BLOCK, out.batch)
        numbers = (out.rows, step.parts.batch // out.batch, step.shift, _SUM_BLOCK)

        def launch(arena: Tensor) -> TritonCall:
            tensors = (x and x.tensor(arena) for x in (step.parts, step.parts_low, out, step.out_low))
            return TritonCall(triton_split_k_sum, grid, *tensors, *numbers, **_OPTIONS)

        return launch


def _descriptor(arena: Tensor, x: MatrixBatch, rows: int, cols: int) -> TensorDescriptor:
    """For tiles of this size in any matrix that is shaped and transposed as `x` is."""
    block = [1, cols, rows] if x.transposed else [1, rows, cols]
    return TensorDescriptor(arena, [len(arena) // UNIT.value, x.rows, x.cols], [UNIT.value, x.cols, 1], block)
