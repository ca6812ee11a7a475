"""The fused clip: from the leaves' sums to a label's norm, coefficient and vote, without a trip to the host.

Any traced rule of a reduction runs this way. Its values are float64, in which no gradient's square overflows.
"""

from collections.abc import Mapping

import torch

from .formula import Formula
from .kernel import Address, Pointwise


def add_rule(
    kernel: Pointwise, formula: Formula, inputs: Mapping[str, str], outputs: Mapping[str, tuple[Address, torch.dtype]]
) -> dict[str, str]:
    """Stores the outputs that have an address, and returns the names of all."""
    names = kernel.inline(formula, {name: kernel.let(f"{x}.to(tl.float64)") for name, x in inputs.items()}, wide=True)
    results = {output: names[value.name] for output, value in formula.outputs.items()}
    for output, (address, dtype) in outputs.items():
        kernel.store(address, dtype, f"({results[output]} != 0)" if dtype == torch.bool else results[output])
    kernel.whole_vectors = False  # it is short, and so need not compile twice
    return results
