"""What the product kernel is compiled for, and what it is told when it is launched."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from .boxes import BOX

# The kernel's TMA descriptors. The last two load for two blocks at once.
A, A_LOW, B, B_LOW, ADDEND_0, ADDEND_1, OUT, OUT_LOW, B_PAIR, B_LOW_PAIR = range(10)
CLUSTER = 2


@dataclass(frozen=True)
class Form:
    split: bool
    wide: bool
    """The two warpgroups share a 128 × 256 tile, which loads a third less. Otherwise they take 128 × 128 tiles in
    turn, and one's epilogue runs under the other's wgmma."""

    @property
    def part(self) -> tuple[int, int]:
        """What one warpgroup computes."""
        return (64, 256) if self.wide else (128, 128)

    @property
    def stages(self) -> int:
        return 4 if self.wide else 5

    def first_box(self, position: Any) -> Any:
        """A stage holds two boxes of A and then B's, or a warpgroup's part of an addend."""
        return position % self.stages * (2 + self.part[1] // BOX)


class Options(NamedTuple):
    """The fields of a `Product` that need no kernel of their own. Steps count ring stages."""

    scale: Float32
    shift: Float32
    weight_0: Float32
    weight_1: Float32
    addends: Int32
    factor_power: Int32
    diagonal_steps: Int32
    flush_steps: Int32
    keeps_low: Int32
    transposed: Int32
    mirror: Int32
    dither: Int32
    transposed_operands: Int32
    """0 for none, 1 for B, 2 for both."""
