"""An owner's part of a round: from the pieces it received straight into the padded stacks, and back into its reply."""

from collections.abc import Sequence

from torch import Tensor

from ...kernels.pointwise.kernel import Address
from ...kernels.pointwise.wire import Grids
from ...kernels.program import Program
from ...kernels.syrk.buckets import Job, add_jobs
from ...kernels.syrk.product import Kernels
from ...plan.plan import Fusion
from ...polar import Schedule
from ...sharding.rounds import HEADER, Box, Owned

_RECEIVED, _REPLIED, _GRIDS = range(3)


class OwnerProgram:
    def __init__(self, kernels: Kernels, matrices: Sequence[tuple[Fusion, Owned]], limit: int) -> None:
        self._program, grids = Program(kernels), Grids()
        add_jobs(self._program, [self._job(fusion, owned, grids) for fusion, owned in matrices], limit)
        self._grids = grids.tensor(kernels.device) if matrices else None

    def run(self, received: Tensor, replied: Tensor) -> None:
        if self._grids is not None:
            self._program.run([(received, replied, self._grids)])

    def _job(self, fusion: Fusion, owned: Owned, grids: Grids) -> Job:
        schedule, block, operand = fusion.matrix and fusion.matrix.stage.identity, owned.block, self._program.operand
        assert isinstance(schedule, Schedule) and block.count == 1

        def grid(boxes: Sequence[Box]) -> tuple[Address, Address, int]:
            shape = (block.stop - block.start, *fusion.leaf.shape[1:])
            vector, lookup, starts = grids.add(shape, block.cols, {box.corner: box.offset for box in boxes})
            return operand(_GRIDS, lookup), operand(_GRIDS, starts), vector

        received, replied = grid(owned.received), grid(owned.replied)
        return Job(
            schedule,
            1,
            (block.rows, block.cols),
            read=lambda row, _: row.gather(operand(_RECEIVED), operand(_RECEIVED, -2 * HEADER), *received),
            write=lambda row, _, value: row.scatter(operand(_REPLIED), *replied, value),
        )
