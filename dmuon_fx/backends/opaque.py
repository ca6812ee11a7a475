"""Runs a stage made by `from_functions`."""

from typing import Any

import torch
from torch import Tensor

from ..plan.plan import Call, Plan
from ..plan.tree import DTYPES
from ..sharding.dtensor import place_like, unwrap, wrap
from .step import Step


def call_opaque(step: Step, phase: Call) -> None:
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
        update = update if update.dtype in DTYPES else update.to(step.plan.leaves[i].work_dtype)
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
