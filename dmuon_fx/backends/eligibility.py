"""Which runs the kernels can take. The rest run as torch operations, to the same result."""

import torch

from ..kernels.pointwise.operations import unsupported
from ..kernels.pointwise.wire import column_dimension
from ..plan.plan import Fusion
from ..polar import Schedule
from .operands import is_dense, memory_order
from .outputs import Order
from .step import Step

_LARGEST_MATRIX = 2**31 - 2**26  # within a padded matrix, offsets are 32-bit


def fallback_reason(fusion: Fusion) -> str | None:
    """Why a run cannot be fused, whatever its tensors."""
    if fusion.leaf.dtype == torch.float64:
        return "it is float64"
    uses = fusion.before + fusion.after
    for use in uses:
        if use.lines and use.lines.scattered:
            return f"the rows that {use.stage.name} scales are scattered in memory"
        for part in use.parts:
            if cause := unsupported(part.formula):
                return f"{use.stage.name} uses {cause}"
    if not fusion.matrix:
        return None
    if not isinstance(fusion.matrix.stage.identity, Schedule):
        return f"{fusion.matrix.stage.name} is a function of whole matrices"
    if not fusion.matrix.view.keeps_order(fusion.leaf.shape):
        return "its matrices are interleaved in memory"
    borders = {part.stop for use in uses for part in use.parts}
    spans = [(block.start, block.stop) for block in fusion.matrix.blocks]
    spans += [fusion.leaf.local_rows(block.start, block.stop) for block in fusion.matrix.travelling]
    if any(start < border < stop for start, stop in spans for border in borders):
        return "two of its stages read it as different matrices"
    if any(block.rows * block.cols > _LARGEST_MATRIX for block in fusion.matrix.blocks + fusion.matrix.travelling):
        return "a matrix has about 2³¹ elements or more"
    if fusion.travels and column_dimension(fusion.leaf.shape, fusion.matrix.travelling[0].cols) is None:
        return "it travels, and a row of its matrices is part of a dimension"
    return None


def shared_order(step: Step, fusion: Fusion) -> Order | None:
    """A memory order in which the kernels can walk the run's parameter and state together, if there is one."""
    uses, update = fusion.before + fusion.after, step.update_of(fusion.leaf)
    tensors = [step.state[slot] for use in uses for slot in use.slots.values()]
    if step.params is not None:
        tensors.append(step.params[fusion.leaf.index])
    if any(x.dtype == torch.float64 for x in (update, *tensors)):
        return None
    order = memory_order((*tensors, update)[0])
    if all(is_dense(x, order) for x in tensors or [update]) and _can_walk(fusion, order):
        return order
    return None if tensors else tuple(range(update.ndim))  # an update alone can be copied into any order


def _can_walk(fusion: Fusion, order: Order) -> bool:
    uses, shape = fusion.before + fusion.after, fusion.leaf.local_shape
    if order == tuple(range(len(shape))):
        return True
    # Another order within each row, as in channels_last, only permutes a matrix's columns, and its polar factor's too.
    blocks = fusion.matrix.blocks if fusion.matrix else ()
    whole_rows = not fusion.travels and all(block.cols == shape[1:].numel() for block in blocks)
    whole_rows = whole_rows and all(use.lines.count == shape[0] for use in uses if use.lines)
    uncut = not fusion.matrix and all(len(use.parts) == 1 and not use.lines for use in uses)
    return uncut or (order[0] == 0 and whole_rows)
