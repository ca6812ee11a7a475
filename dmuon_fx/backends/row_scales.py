"""Computes each row's scale: from the rows' norms, or from a table."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..modes import constant
from ..plan.hyper import as_tensor
from ..plan.plan import RowMeasure, RowTable
from ..sharding.group import all_reduce_, all_reduce_max_
from .measure import root
from .step import Step


def measure_rows(step: Step, phase: RowMeasure, line_squares: Tensor) -> Tensor:
    """Steps the stage's state, and returns a scale for each line. Every rank runs the rule on all its groups' rows."""
    stage, entries = phase.stage, constant(phase.entries)
    squares = line_squares.new_zeros(len(phase.order)).scatter(0, entries, line_squares)
    for group, span in phase.sums:
        all_reduce_(group, squares[span])
    norms = root(squares, step.differentiated)
    keywords = {name: as_tensor(value, norms.dtype, norms.device) for name, value in step.hyper[phase.position].items()}
    stored = {name: torch.cat([step.state[slot] for slot in slots]) for name, slots in phase.slots.items()}
    old = {name: values.index_select(0, constant(phase.order)).double() for name, values in stored.items()}

    scales, states = [], []
    for span, rows, cols, replicas, leaves in phase.batches:
        own = norms[span].view(-1, rows) if replicas == 1 else norms[span].view(-1, rows) / replicas**0.5
        before = {name: values[span].view(-1, rows) for name, values in old.items()}
        scale, after = stage.checked(stage.rule(own, dict(before), cols, **keywords), own)
        counts = step.finite if step.live is None else step.live[leaves, None]
        scales.append(scale)
        states.append(after if counts is None else {name: after[name].where(counts, before[name]) for name in after})

    for name, slots in phase.slots.items():
        new = _joined([state[name] for state in states]).to(stored[name].dtype).index_select(0, constant(phase.places))
        step.store_parts(slots, new.split_with_sizes(phase.sizes))
    return _joined(scales).index_select(0, entries)


def look_up_rows(step: Step, phase: RowTable) -> Tensor:
    """A scale for each line."""
    stage, device, hyper = phase.stage, step.plan.device, dict(step.hyper[phase.position])
    given: list[Any] = [hyper.pop(name) for name in stage.vectors]
    values = torch.hstack([as_tensor(x, x.dtype, device) for x in given]).double()
    for group in step.plan.groups:
        all_reduce_max_(group, values)
    table = stage.table(values, **{name: as_tensor(value, values.dtype, device) for name, value in hyper.items()})
    return table.index_select(0, constant(phase.entries))


def _joined(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([batch.flatten() for batch in batches])
