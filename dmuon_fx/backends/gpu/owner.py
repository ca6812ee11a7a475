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
# A collective holds about an eighth of the SMs, and in each GPC it may split a pair that a product's cluster needs.
_SPARE_FOR_COLLECTIVES = 3 / 16


def stored_shape(fusion: Fusion, owned: Owned) -> tuple[int, int] | None:
    """The shape of a 16-bit block's one matrix as it lies in the leaf, or None if the kernels cannot find it there."""
    assert fusion.matrix
    shape = fusion.leaf.shape
    stored = StoredMatrices.of(fusion.matrix.view, owned.block, shape, tuple(range(len(shape))))
    return stored.shape if stored.dense and column_dimension(shape, stored.shape[1]) else None


class OwnerProgram:
    def __init__(
        self, kernels: Kernels, matrices: Sequence[tuple[Fusion, Owned]], limit: int, streams: int, crowded: bool
    ) -> None:
        """If `crowded`, other rounds' products and collectives run beside it."""
        self._program, grids = Program(kernels), Grids()
        jobs = [self._job(fusion, owned, grids) for fusion, owned in matrices]
        add_jobs(self._program, jobs, limit, most_streams=streams, spare=_SPARE_FOR_COLLECTIVES * crowded)
        # The reply waits for all of it, so its passes too go ahead of other rounds' packing.
        self._program.launches[:] = [(stream._replace(urgent=True), x) for stream, x in self._program.launches]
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
