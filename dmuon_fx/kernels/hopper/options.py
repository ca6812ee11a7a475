"""What the product kernel is told when it is launched."""

from typing import NamedTuple

from cutlass import Float32, Int32

# The kernel's TMA descriptors.
A, A_LOW, B, B_LOW, ADDEND_0, ADDEND_1, OUT, OUT_LOW = range(8)


class Options(NamedTuple):
    """The fields of a `Product`. A step takes the sum one box further."""

    scale: Float32
    shift: Float32
    weight_0: Float32
    weight_1: Float32
    addends: Int32
    factor_power: Int32
    split: Int32
    low_diagonal: Int32
    flush_steps: Int32
    keeps_low: Int32
    transposed: Int32
    mirror: Int32
    dither: Int32
    transposed_operands: Int32
    """0 for none, 1 for B, 2 for both."""
    stage_boxes: Int32
