"""Compares the kernels with torch operations by value, before they train anything on an untried kind of GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.gpu.orthogonalize import orthogonalize_with_kernels
from ..backends.torch.polar import orthogonalize_with_torch
from ..kernels.syrk.product import Kernels
from ..polar import HALLEY

# A wide and a tall matrix that are large enough to take every variant of the product, and one that takes small tiles.
_SHAPES = ((656, 768), (768, 656), (24, 256))
# The relative error allowed to each matrix, which is several times the H100's, and the documented singular value.
_TOLERANCES = {"random": 0.02, "spiked": 0.05}
_LARGEST_SINGULAR_VALUE = 1.2


def check_by_value(kernels: Kernels, shapes: Sequence[tuple[int, int]] = _SHAPES) -> None:
    """Raises an `ArithmeticError` if a polar factor is wrong. The reference is computed on the CPU, in float64."""
    generator = torch.Generator().manual_seed(0)
    for rows, cols in shapes:
        x = _random_and_spiked(rows, cols, generator)
        results = orthogonalize_with_kernels(kernels, x.to(kernels.device), HALLEY).cpu().double()
        references = orthogonalize_with_torch(x.double(), HALLEY, plain=True)
        for (kind, tolerance), result, reference in zip(_TOLERANCES.items(), results, references, strict=True):
            what = f"the polar factor of a {kind} {rows} × {cols} matrix"
            error = ((result - reference).norm() / reference.norm()).item()
            if not error < tolerance:
                raise ArithmeticError(f"{what} is {error:.2g} from that of torch operations; the limit is {tolerance}")
            largest = torch.linalg.matrix_norm(result, 2).item()
            if largest >= _LARGEST_SINGULAR_VALUE:
                raise ArithmeticError(f"{what} has a singular value of {largest:.3g}")


def _random_and_spiked(rows: int, cols: int, generator: torch.Generator) -> Tensor:
    """The spike is a sum of like terms, which shows a tensor core that truncates too much or flushes subnormals."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    spike = normal(rows, 3).sign() @ normal(3, cols).sign()
    return torch.stack([normal(rows, cols), spike / spike.norm() + 2e-3 * normal(rows, cols) / max(rows, cols) ** 0.5])
