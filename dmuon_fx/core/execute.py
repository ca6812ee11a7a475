"""Takes a step through its plan's phases, on either engine."""

import torch
from torch import Tensor

from .hyper import Scalar
from .plan import COUNT, SKIPPED, Call, Measure, Sweep
from .step import Engine, Step


def execute(step: Step, engine: Engine) -> None:
    plan = step.plan
    raw = engine.squared_norms(plan.active) if plan.measures_raw else None
    if plan.guarded:
        assert raw is not None
        step.finite = raw.sum() < torch.inf
        if not step.plain:  # a NaN in the branch that `where` drops would still reach the derivative
            step.updates = [None if update is None else step.gate(update, 0.0) for update in step.updates]

    measured: list[tuple[Measure, Tensor]] = []
    for phase in plan.phases:
        if isinstance(phase, Sweep):
            engine.sweep(phase)
        elif isinstance(phase, Measure):
            squares = raw if phase.raw and raw is not None else engine.squared_norms(phase.leaves)
            measured.append((phase, _measure(step, phase, squares)))
        else:
            _call(step, phase)

    # Bookkeeping comes last, so that the host does it while the device works.
    for phase, norms in measured:
        if phase.record_slots:
            for slot, value in zip(phase.record_slots, (*norms, *step.scales[phase.position]), strict=True):
                step.store(slot, value, gated=False)
    if not step.in_place:
        for leaf in plan.frozen:
            step.updates[leaf.index] = torch.zeros_like(step.update_of(leaf), dtype=leaf.work_dtype)
    step.store(COUNT, step.state[COUNT] + (1 if step.finite is None else step.finite), gated=False)
    if step.finite is not None:
        step.store(SKIPPED, step.state[SKIPPED] + ~step.finite, gated=False)


def as_tensor(value: Scalar, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, dtype, non_blocking=device.type != "cpu")
    return torch.full((), value, dtype=dtype, device=device)


def _measure(step: Step, phase: Measure, squares: Tensor) -> Tensor:
    stage = phase.stage
    squares = squares[phase.members] if stage.segments is None else torch.where(phase.members, squares, 0.0).sum(1)
    # The root has no derivative at zero.
    norms = (
        squares.sqrt() if step.plain else torch.where(squares == 0, 0.0, squares.masked_fill(squares == 0, 1).sqrt())
    )
    hyper = {name: as_tensor(value, norms.dtype, norms.device) for name, value in step.hyper[phase.position].items()}
    if stage.per_segment:
        hyper = {stage.per_segment: torch.stack([hyper[label] for label in phase.labels])}
    scales = stage.rule(norms, **hyper)
    if not isinstance(scales, Tensor) or scales.shape not in ((), norms.shape):
        raise ValueError(f"normwise stage {stage.name!r} must return a tensor with a scale for each of its norms.")
    step.scales[phase.position] = scales.expand(norms.shape)
    return norms


def _call(step: Step, phase: Call) -> None:
    absent = {leaf.index for leaf in phase.leaves if step.updates[leaf.index] is None}
    params = None if step.params is None else [step.params[leaf.index] for leaf in phase.leaves]
    updates = [
        torch.zeros_like(params[i], dtype=leaf.work_dtype)
        if params and leaf.index in absent
        else step.update_of(leaf).to(leaf.work_dtype)
        for i, leaf in enumerate(phase.leaves)
    ]
    new_updates, new_state = phase.stage.update(
        phase.tree.unflatten(updates),
        phase.state_tree.unflatten(step.state[slot] for slot in phase.slots),
        None if params is None else phase.tree.unflatten(params),
    )
    for leaf, update in zip(phase.leaves, phase.tree.flatten_up_to(new_updates), strict=True):
        if not isinstance(update, Tensor) or update.shape != leaf.shape:
            raise ValueError(
                f"stage {phase.stage.name!r} must return a tensor of shape {tuple(leaf.shape)} for leaf {leaf.path!r}."
            )
        # The update may be an old state tensor, which a step in place is about to overwrite.
        step.updates[leaf.index] = None if leaf.index in absent else update.clone() if step.in_place else update
    values = [torch.as_tensor(value).clone() for value in phase.state_tree.flatten_up_to(new_state)]
    for slot, value in zip(phase.slots, values, strict=True):
        if step.plan.slots[slot].like not in absent:
            step.store(slot, value)
