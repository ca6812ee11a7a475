"""What the product kernel is told when it is launched."""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, select_

# The kernel's TMA descriptors.
A, A_LOW, B, B_LOW, OUT, OUT_LOW, FIRST_ADDEND = range(7)


class Options(NamedTuple):
    """The fields of a `Product`. A step takes the sum one box further."""

    scale: Float32
    shift: Float32
    a_low_weight: Float32
    weight_0: Float32
    weight_1: Float32
    weight_2: Float32
    weight_3: Float32
    addends: Int32
    factor_power: Int32
    split: Int32
    low_diagonal: Int32
    flush_steps: Int32
    keeps_low: Int32
    low_band: Int32
    transposed: Int32
    mirror: Int32
    dither: Int32
    transposed_operands: Int32
    """0 for none, 1 for B, 2 for both."""
    stage_boxes: Int32

    def weight(self, addend: Any) -> Any:
        chosen = self.weight_0
        for n, weight in enumerate((self.weight_1, self.weight_2, self.weight_3), 1):
            chosen = Float32(select_(addend == n, weight, chosen))
        return chosen
