"""Takes a step through its plan's phases, on either engine."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..sharding.dtensor import place_like, unwrap, wrap
from .exchange import run_rounds
from .hyper import as_tensor
from .modes import constant
from .plan import COUNT, SKIPPED, Call, Exchange, Measure, Plan, Sweep
from .rounds import rounds_of
from .step import Engine, Step


def execute(step: Step, engine: Engine) -> None:
    plan = step.plan
    shards = step.shards if plan.teams else None
    measure = partial(engine.squared_norms, plan.active) if plan.measures_raw else None
    raw, present = shards.agree(step.updates, measure) if shards else (measure() if measure else None, None)
    if plan.guarded:
        assert raw is not None
        step.finite = raw.sum() < torch.inf
        if not step.plain:  # a NaN in the branch that `where` drops would still reach the derivative
            step.updates = [None if update is None else step.gate(update, 0.0) for update in step.updates]
    if present is not None:
        step.live = present if step.finite is None else present & step.finite

    measured: list[tuple[Measure, tuple[Tensor, ...]]] = []
    for phase in plan.phases:
        if isinstance(phase, Sweep):
            engine.sweep(phase)
        elif isinstance(phase, Exchange):
            run_rounds(rounds_of(phase), engine.courier(phase))
        elif isinstance(phase, Measure):
            record = _measure(step, phase, raw) if phase.raw and raw is not None else None
            if record is None or (plan.guarded and not step.plain):  # derivatives go through the gated gradients
                squares = engine.squared_norms(phase.leaves)
                if shards:
                    squares = shards.total(squares if present is None else squares.where(present, 0.0))
                gated = _measure(step, phase, squares)
                record = gated if record is None else tuple(map(step.gate, gated, map(Tensor.detach, record)))
            measured.append((phase, record))
        else:
            _call(step, phase)

    # Bookkeeping comes last, so that the host does it while the device works.
    for phase, (norms, scales) in measured:
        if phase.record_slots:
            for slot, value in zip(phase.record_slots, (*norms, *scales), strict=True):
                step.store(slot, value, gated=False)
    if not step.in_place:
        for leaf in plan.frozen:
            step.updates[leaf.index] = torch.zeros_like(step.update_of(leaf), dtype=leaf.work_dtype)
    step.store(COUNT, step.state[COUNT] + (1 if step.finite is None else step.finite), gated=False)
    if step.finite is not None:
        step.store(SKIPPED, step.state[SKIPPED] + ~step.finite, gated=False)


def _measure(step: Step, phase: Measure, squares: Tensor) -> tuple[Tensor, ...]:
    """Sets the stage's scales, and returns its norms and those scales."""
    stage, members = phase.stage, constant(phase.members)
    squares = squares[members] if stage.segments is None else torch.where(members, squares, 0.0).sum(1)
    # The root has no derivative at zero.
    norms = (
        squares.sqrt() if step.plain else torch.where(squares == 0, 0.0, squares.masked_fill(squares == 0, 1).sqrt())
    )
    hyper = {name: as_tensor(value, norms.dtype, norms.device) for name, value in step.hyper[phase.position].items()}
    if stage.per_segment:
        hyper = {stage.per_segment: torch.stack([hyper[label] for label in phase.labels])}
    step.scales[phase.position] = stage.checked(stage.rule(norms, **hyper), norms)
    return norms, step.scales[phase.position]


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
        updates = wrap([step.gate(update, 0.0, i) for update, i in zip(updates, indices, strict=True)], update_specs)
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
