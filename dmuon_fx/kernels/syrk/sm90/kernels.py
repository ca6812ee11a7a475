"""The SM90 backend."""

from functools import partial

import torch
from torch import Tensor

from ...launch import HostCall, Launch
from ..product import TILE, BlockFactor, Product
from ..triton_products import TritonKernels
from .block_factor import HopperBlockFactor
from .compiled import compiled
from .options import Options
from .patches import BOX, CLUSTER, Patch, work_table
from .product import HopperProduct
from .ring import HALF_STAGE
from .sums import FORMS, Form

# Large products are bound by power, not by SMs, so another stream's memory passes get a few nearly for free.
_SPARE_PROCESSORS = 16


class HopperKernels(TritonKernels):
    """Squares of a single tile or less stay with Triton, whose tiles can shrink to fit them."""

    name = "cute"
    probe_size = TILE

    def product(self, product: Product, alone: bool = True) -> Launch:
        p = product
        if min(p.a.rows, p.a.cols) <= TILE:
            return super().product(p)
        processors = torch.cuda.get_device_properties(self.device).multi_processor_count
        if not alone and p.a.batch * len(p.tiles) >= 4 * processors:
            processors -= _SPARE_PROCESSORS
        table = work_table(p, processors // CLUSTER)
        split, widest = p.b_low is not None, int(table[..., Patch._fields.index("width")].max())
        transposed_operands = p.a.transposed + p.b.transposed
        assert p.b.transposed >= p.a.transposed and Form(split, transposed_operands, widest) in FORMS
        work, kernel = torch.from_numpy(table).to(self.device), compiled(HopperProduct())
        weights, addends = zip(*p.padded_addends, strict=True)
        planes = (p.a, p.a_low or p.a, p.b, p.b_low or p.b, p.out, p.out_low or p.out, *addends)
        options = Options(
            p.scale,
            p.shift,
            p.a_low_weight,
            weights[0],
            weights[1],
            weights[2],
            weights[3],
            addends=len(p.addends),
            factor_power=p.factor_power,
            split=int(split),
            low_diagonal=int(p.a_low is not None and not split),
            flush_steps=(p.flush_every or 1 << 30) // BOX,
            keeps_low=int(p.out_low is not None),
            low_band=int(p.low_band),
            transposed=int(p.out.transposed),
            mirror=int(p.mirror),
            dither=int(p.dither),
            transposed_operands=transposed_operands,
            stage_boxes=2 * HALF_STAGE if split else max(2 + widest, HALF_STAGE),
        )

        def launch(arena: Tensor) -> HostCall:
            return HostCall(
                partial(kernel, tuple(x.tensor(arena) for x in planes), work, p.factor_tensor(arena), options)
            )

        return launch

    def block_factor(self, factor: BlockFactor) -> Launch:
        if factor.size < TILE:
            return super().block_factor(factor)
        kernel = compiled(HopperBlockFactor())
        return lambda arena: HostCall(
            partial(kernel, *(x.tensor(arena) for x in factor.planes), factor.corner, factor.gain)
        )
