"""The SM90 backend."""

import torch
from torch import Tensor

from ..product import TILE, BlockFactor, Launch, Product
from ..tiling import paired, widened, work_list
from ..triton_products import TritonKernels
from .block_factor import HopperBlockFactor
from .boxes import BOX
from .compiled import compiled
from .form import CLUSTER, Options
from .product import HopperProduct

# Large products are bound by power, not by SMs, so another stream's memory passes get a few nearly for free.
_SPARE_PROCESSORS = 16


def _prefers_wide_tiles(p: Product) -> bool:
    """They load less and keep blocks in step, which long sums need to share L2, but their epilogue is exposed."""
    depth = p.a.rows if p.a.transposed else p.a.cols
    whole = p.b_low is None and bool((p.tiles[:, 3] - p.tiles[:, 2] == depth).all())
    side = min(p.a.rows, p.a.cols)
    return whole and side >= 1024 and (depth >= 4096 or (side >= 2048 and not p.addends))


class HopperKernels(TritonKernels):
    """Squares of a single tile or less stay with Triton, whose tiles can shrink to fit them."""

    name = "cute"
    probe_size = TILE

    def product(self, product: Product, alone: bool = True) -> Launch:
        p = product
        if min(p.a.rows, p.a.cols) <= TILE:
            return super().product(p)
        assert p.b.transposed or not p.a.transposed
        split, wide = p.b_low is not None, _prefers_wide_tiles(p)
        work = torch.from_numpy(paired(work_list(widened(p) if wide else p))).to(self.device)
        kernel = compiled(HopperProduct(split, wide))
        weights, addends = zip(*p.addends, *[(0.0, p.out)] * (2 - len(p.addends)), strict=True)
        planes = (p.a, p.a_low or p.a, p.b, p.b_low or p.b, *addends, p.out, p.out_low or p.out)
        options = Options(
            p.scale,
            p.shift,
            weights[0],
            weights[1],
            addends=len(p.addends),
            factor_power=p.factor_power,
            diagonal_steps=TILE // BOX if p.a_low and not split else 0,
            flush_steps=(p.flush_every or 1 << 30) // BOX * (2 if split else 1),
            keeps_low=int(p.out_low is not None),
            transposed=int(p.out.transposed),
            mirror=int(p.mirror),
            dither=int(p.dither),
            transposed_operands=p.a.transposed + p.b.transposed,
        )
        processors = torch.cuda.get_device_properties(self.device).multi_processor_count
        if not alone and len(work) >= 4 * processors:
            processors -= _SPARE_PROCESSORS
        blocks = min(processors // CLUSTER * CLUSTER, len(work))

        def launch(arena: Tensor) -> None:
            kernel(tuple(plane.tensor(arena) for plane in planes), work, p.factor_tensor(arena), options, blocks)

        return launch

    def block_factor(self, factor: BlockFactor) -> Launch:
        if factor.size < TILE:
            return super().block_factor(factor)
        kernel = compiled(HopperBlockFactor())
        return lambda arena: kernel(*(plane.tensor(arena) for plane in factor.planes), factor.corner, factor.gain)
