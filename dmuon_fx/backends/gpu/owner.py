"""An owner's part of a round: from the shards it received straight into the padded stacks, and back over them."""

from collections.abc import Sequence

from torch import Tensor

from ...kernels.buckets import Job, add_jobs
from ...kernels.pointwise.kernel import Address
from ...kernels.program import Program
from ...kernels.syrk.product import Kernels
from ...kernels.wire import Grids, column_dimension
from ...plan.plan import Fusion
from ...sharding.buffers import HEADER, Owned
from ..eligibility import StoredMatrices

_BUFFER, _GRIDS = range(2)


def stored_shape(fusion: Fusion, owned: Owned) -> tuple[int, int] | None:
    """The shape of a 16-bit block's one matrix as it lies in the leaf, or None if the kernels cannot find it there."""
    assert fusion.matrix
    shape = fusion.leaf.shape
    stored = StoredMatrices.of(fusion.matrix.view, owned.block, shape, tuple(range(len(shape))))
    return stored.shape if stored.dense and column_dimension(shape, stored.shape[1]) else None


class OwnerProgram:
    def __init__(self, kernels: Kernels, matrices: Sequence[tuple[Fusion, Owned]], limit: int, crowded: bool) -> None:
        self._program, grids = Program(kernels), Grids()
        add_jobs(self._program, [self._job(fusion, owned, grids) for fusion, owned in matrices], limit, crowded=crowded)
        self._grids, self.scratch = grids.tensor(kernels.device), self._program.scratch

    def run(self, buffer: Tensor, arena: Tensor) -> None:
        self._program.run([(buffer, self._grids)], arena=arena)

    def _job(self, fusion: Fusion, owned: Owned, grids: Grids) -> Job:
        schedule, shape = fusion.matrix and fusion.matrix.stage.schedule, stored_shape(fusion, owned)
        assert schedule and shape
        operand, whole = self._program.operand, (owned.block.stop - owned.block.start, *fusion.leaf.shape[1:])
        vector, lookup, starts = grids.add(whole, shape[1], {box.corner: box.offset for box in owned.boxes})
        grid: tuple[Address, Address, int] = operand(_GRIDS, lookup), operand(_GRIDS, starts), vector
        return Job(
            schedule,
            1,
            shape,
            read=lambda kernel, _: kernel.gather(operand(_BUFFER), operand(_BUFFER, -2 * HEADER), *grid),
            write=lambda kernel, _, value: kernel.scatter(operand(_BUFFER), *grid, value),
        )
