"""Which runs the kernels can take. The rest run as torch operations, to the same result."""

import torch

from ...kernels.operations import unsupported
from ...kernels.pieces import column_dimension
from ...kernels.schedules import Schedule
from ..plan import Run
from ..step import Step
from .operands import is_dense, memory_order
from .outputs import Order

_LARGEST_MATRIX = 2**31 - 2**26  # within a padded matrix, offsets are 32-bit


def obstacle(run: Run) -> str | None:
    """Why a run cannot be fused, whatever its tensors."""
    if run.leaf.dtype == torch.float64:
        return "it is float64"
    uses = run.before + run.after
    for use in uses:
        if use.lines and use.lines.scattered:
            return f"the rows that {use.stage.name} scales are scattered in memory"
        for part in use.parts:
            if cause := unsupported(part.formula):
                return f"{use.stage.name} uses {cause}"
    if not run.matrix:
        return None
    if not isinstance(run.matrix.stage.identity, Schedule):
        return f"{run.matrix.stage.name} is a function of whole matrices"
    if not run.matrix.reading.keeps_order(run.leaf.shape):
        return "its matrices are interleaved in memory"
    borders = {part.stop for use in uses for part in use.parts}
    spans = [(slab.start, slab.stop) for slab in run.matrix.slabs]
    spans += [run.leaf.local_rows(slab.start, slab.stop) for slab in run.matrix.travelling]
    if any(start < border < stop for start, stop in spans for border in borders):
        return "two of its stages read it as different matrices"
    if any(slab.rows * slab.cols > _LARGEST_MATRIX for slab in run.matrix.slabs + run.matrix.travelling):
        return "a matrix has about 2³¹ elements or more"
    if run.travels and column_dimension(run.leaf.shape, run.matrix.travelling[0].cols) is None:
        return "it travels, and a row of its matrices is part of a dimension"
    return None


def shared_order(step: Step, run: Run) -> Order | None:
    """A memory order in which the kernels can walk the run's parameter and state together, if there is one."""
    uses, update = run.before + run.after, step.update_of(run.leaf)
    tensors = [step.state[slot] for use in uses for slot in use.slots.values()]
    if step.params is not None:
        tensors.append(step.params[run.leaf.index])
    if any(x.dtype == torch.float64 for x in (update, *tensors)):
        return None
    order = memory_order((*tensors, update)[0])
    if all(is_dense(x, order) for x in tensors or [update]) and _can_walk(run, order):
        return order
    return None if tensors else tuple(range(update.ndim))  # an update alone can be copied into any order


def _can_walk(run: Run, order: Order) -> bool:
    uses, shape = run.before + run.after, run.leaf.local_shape
    if order == tuple(range(len(shape))):
        return True
    # Another order within each row, as in channels_last, only permutes a matrix's columns, and its polar factor's too.
    slabs = run.matrix.slabs if run.matrix else ()
    whole_rows = not run.travels and all(slab.cols == shape[1:].numel() for slab in slabs)
    whole_rows = whole_rows and all(use.lines.count == shape[0] for use in uses if use.lines)
    uncut = not run.matrix and all(len(use.parts) == 1 and not use.lines for use in uses)
    return uncut or (order[0] == 0 and whole_rows)
