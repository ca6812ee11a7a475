"""An owner's part of a round: from the pieces it received straight into the padded stacks, and back into its reply."""

from collections.abc import Sequence

from torch import Tensor

from ...kernels.buckets import Job, add_jobs
from ...kernels.pieces import Grids
from ...kernels.product import Kernels
from ...kernels.program import Program
from ...kernels.rows import Address
from ...kernels.schedules import Schedule
from ..plan import Run
from ..sharded.rounds import HEADER, Box, Owned

_RECEIVED, _REPLIED, _GRIDS = range(3)


class OwnerProgram:
    def __init__(self, kernels: Kernels, matrices: Sequence[tuple[Run, Owned]], limit: int) -> None:
        self._program, grids = Program(kernels), Grids()
        add_jobs(self._program, [self._job(run, owned, grids) for run, owned in matrices], limit)
        self._grids = grids.tensor(kernels.device) if matrices else None

    def run(self, received: Tensor, replied: Tensor) -> None:
        if self._grids is not None:
            self._program.run([(received, replied, self._grids)])

    def _job(self, run: Run, owned: Owned, grids: Grids) -> Job:
        schedule, slab, operand = run.matrix and run.matrix.stage.identity, owned.slab, self._program.operand
        assert isinstance(schedule, Schedule) and slab.count == 1

        def grid(boxes: Sequence[Box]) -> tuple[Address, Address, int]:
            shape = (slab.stop - slab.start, *run.leaf.shape[1:])
            vector, lookup, starts = grids.add(shape, slab.cols, {box.corner: box.offset for box in boxes})
            return operand(_GRIDS, lookup), operand(_GRIDS, starts), vector

        received, replied = grid(owned.received), grid(owned.replied)
        return Job(
            schedule,
            1,
            (slab.rows, slab.cols),
            read=lambda row, _: row.gather(operand(_RECEIVED), operand(_RECEIVED, -2 * HEADER), *received),
            write=lambda row, _, value: row.scatter(operand(_REPLIED), *replied, value),
        )
