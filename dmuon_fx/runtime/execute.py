"""Takes a step through its plan's phases, on either engine."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..backends.measure import Measurement, Verdict, measure
from ..backends.opaque import call_opaque
from ..backends.row_scales import look_up_rows, measure_rows
from ..backends.step import Backend, Step
from ..modes import can_read
from ..plan.plan import COUNT, SKIPPED, Measure, Pass, RowMeasure, RowTable
from ..sharding.exchange import run_rounds
from ..sharding.owners import Exchange
from ..sharding.rounds import rounds_of


def execute(step: Step, engine: Backend) -> None:
    plan = step.plan
    shards = step.shards if plan.groups else None
    verdict, present = Verdict(None, {}), None
    if shards:
        raw, present = shards.agree(
            step.updates, partial(engine.squared_norms, plan.active) if plan.measures_raw else None
        )
        if step.targets is not None and present is not None:
            shards.check_missing_everywhere(present)
        verdict = verdict if raw is None else engine.verdict(raw)
    elif plan.measures_raw:
        verdict = engine.verdict()
    step.finite = verdict.finite
    step.known_finite = step.finite is not None and can_read(plan.device) and bool(step.finite)
    # A NaN in the branch that `where` drops would still reach a derivative, so those go through gated gradients.
    gates_gradients = plan.guarded and step.differentiated and not step.known_finite
    if gates_gradients:
        step.updates = [None if update is None else step.gate(update) for update in step.updates]
    if present is not None:
        step.live = present if step.finite is None else present & step.finite

    records: list[tuple[tuple[int, ...], Sequence[Tensor]]] = []
    for phase in plan.phases:
        if isinstance(phase, Exchange):
            run_rounds(rounds_of(phase), engine.courier(phase))
        elif isinstance(phase, Pass):
            engine.sweep(phase)
        elif isinstance(phase, Measure):
            used = seen = verdict.measurements.get(phase.position)
            if used is None or gates_gradients:
                squares = engine.squared_norms(phase.leaves)
                if shards:
                    squares = shards.total(squares if present is None else squares.where(present, 0.0))
                used = measure(phase, squares, step.hyper[phase.position], step.differentiated)
                seen = seen and Measurement(*map(step.gate, used, map(Tensor.detach, seen)))
            step.scales[phase.position] = used.scales
            records.append((phase.record_slots, seen or used))
        elif isinstance(phase, RowMeasure):
            step.scales[phase.position] = measure_rows(step, phase, engine.line_squares(phase.lines))
        elif isinstance(phase, RowTable):
            step.scales[phase.position] = look_up_rows(step, phase)
        else:
            call_opaque(step, phase)

    # Bookkeeping comes last, so that the host does it while the device works.
    for slots, record in records:
        if slots:
            step.store_all(slots, record)
    if not step.applies:
        for leaf in plan.frozen:
            step.updates[leaf.index] = torch.zeros_like(step.update_of(leaf), dtype=leaf.work_dtype)
    if step.finite is None or step.known_finite:
        step.add_to(COUNT, 1)
    else:
        step.add_to(COUNT, step.finite)
        step.add_to(SKIPPED, ~step.finite)
