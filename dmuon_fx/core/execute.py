"""Takes a step through its plan's phases, on either engine."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..sharding.dtensor import place_like, unwrap, wrap
from .exchange import run_rounds
from .measure import Measurement, Verdict, judge, measure
from .plan import COUNT, SKIPPED, Call, Exchange, Measure, Plan, RowMeasure, RowTable, Sweep
from .rounds import rounds_of
from .row_scales import look_up_rows, measure_rows
from .step import Engine, Step


def execute(step: Step, engine: Engine) -> None:
    plan = step.plan
    shards = step.shards if plan.teams else None
    verdict, present = Verdict(None, {}), None
    if shards:
        raw, present = shards.agree(
            step.updates, partial(engine.squared_norms, plan.active) if plan.measures_raw else None
        )
        verdict = verdict if raw is None else judge(plan, raw, step.hyper, step.differentiated)
    elif plan.measures_raw:
        verdict = engine.verdict()
    step.finite = verdict.finite
    # A NaN in the branch that `where` drops would still reach a derivative, so those go through gated gradients.
    gates_gradients = plan.guarded and step.differentiated
    if gates_gradients:
        step.updates = [None if update is None else step.gate(update) for update in step.updates]
    if present is not None:
        step.live = present if step.finite is None else present & step.finite

    records: list[tuple[tuple[int, ...], Sequence[Tensor]]] = []
    for phase in plan.phases:
        if isinstance(phase, Sweep):
            engine.sweep(phase)
        elif isinstance(phase, Exchange):
            run_rounds(rounds_of(phase), engine.courier(phase))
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
            _call(step, phase)

    # Bookkeeping comes last, so that the host does it while the device works.
    for slots, record in records:
        if slots:
            step.store_all(slots, torch.cat(list(record)))
    if not step.in_place:
        for leaf in plan.frozen:
            step.updates[leaf.index] = torch.zeros_like(step.update_of(leaf), dtype=leaf.work_dtype)
    step.add_to(COUNT, 1 if step.finite is None else step.finite)
    if step.finite is not None:
        step.add_to(SKIPPED, ~step.finite)


def _call(step: Step, phase: Call) -> None:
    stage, shards = phase.stage, step.shards
    indices = [leaf.index for leaf in phase.leaves]
    absent = {i for i in indices if step.updates[i] is None}
    params = None if step.params is None else [step.params[i] for i in indices]
    updates = [
        torch.zeros_like(params[i], dtype=leaf.work_dtype)
        if params and leaf.index in absent
        else step.update_of(leaf).to(leaf.work_dtype)
        for i, leaf in enumerate(phase.leaves)
    ]
    state = [step.state[slot] for slot in phase.slots]
    if shards:  # the stage sees what the caller passed: DTensors
        update_specs, state_specs = [shards.updates[i] for i in indices], [shards.state[i] for i in phase.slots]
        updates = wrap([step.gate(update, leaf=i) for update, i in zip(updates, indices, strict=True)], update_specs)
        state, params = wrap(state, state_specs), params and wrap(params, [shards.params[i] for i in indices])
    new_updates, new_state = stage.update(
        phase.tree.unflatten(updates),
        phase.state_tree.unflatten(state),
        None if params is None else phase.tree.unflatten(params),
    )
    results: list[Any] = phase.tree.flatten_up_to(new_updates)
    values = [torch.as_tensor(value).clone() for value in phase.state_tree.flatten_up_to(new_state)]
    _check_results(step.plan, phase, results, values)
    if shards:
        results, values = (unwrap(list(map(place_like, *x))) for x in ((results, update_specs), (values, state_specs)))
    for i, update in zip(indices, results, strict=True):
        # The update may be an old state tensor, which a step in place is about to overwrite.
        step.updates[i] = None if i in absent else update.clone() if step.in_place else update
    for slot, value in zip(phase.slots, values, strict=True):
        if (like := step.plan.slots[slot].like) not in absent:
            step.store(slot, value, leaf=like)


def _check_results(plan: Plan, phase: Call, updates: list[Any], state: list[Tensor]) -> None:
    name = phase.stage.name
    for leaf, update in zip(phase.leaves, updates, strict=True):
        if not isinstance(update, Tensor) or update.shape != leaf.shape:
            raise ValueError(
                f"stage {name!r} must return a tensor of shape {tuple(leaf.shape)} for leaf {leaf.path!r}."
            )
    for slot, value in zip((plan.slots[i] for i in phase.slots), state, strict=True):
        if value.shape != slot.shape or (value.is_floating_point() and not slot.dtype.is_floating_point):
            raise ValueError(
                f"stage {name!r} returned state {slot.key[-1]!r} as {tuple(value.shape)} {value.dtype}, but its init "
                f"made {tuple(slot.shape)} {slot.dtype}. Make init return the shape and dtype that update keeps."
            )
