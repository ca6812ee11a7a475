"""Runs a stage made by `from_functions`."""

from typing import Any

import torch
from torch import Tensor

from ..plan.plan import Call, Plan
from ..plan.tree import DTYPES
from ..sharding.dtensor import place_like, unwrap, wrap
from .step import Step


def call_opaque(step: Step, phase: Call) -> None:
    stage, shards, indices = phase.stage, step.shards, [leaf.index for leaf in phase.leaves]
    params = None if step.params is None else [step.params[i] for i in indices]
    # The function gets copies, which it may write into or keep.
    updates = [
        torch.zeros_like(params[i], dtype=leaf.work_dtype)
        if params and (step.updates[leaf.index] is None or leaf.index in step.absent)
        else step.update_of(leaf).to(leaf.work_dtype, copy=True)
        for i, leaf in enumerate(phase.leaves)
    ]
    state, params = [step.state[slot].clone() for slot in phase.slots], params and [x.clone() for x in params]
    if shards:  # the stage sees what the caller passed: DTensors
        update_specs, state_specs = [shards.updates[i] for i in indices], [shards.state[i] for i in phase.slots]
        updates = wrap(list(map(step.unless_skipped, updates)), update_specs)
        state, params = wrap(state, state_specs), params and wrap(params, [shards.params[i] for i in indices])
    new_updates, new_state = stage.update(
        phase.tree.unflatten(updates),
        phase.state_tree.unflatten(state),
        None if params is None else phase.tree.unflatten(params),
    )
    results: list[Any] = phase.tree.flatten_up_to(new_updates)
    values = list(map(torch.as_tensor, phase.state_tree.flatten_up_to(new_state)))
    _check_results(step.plan, phase, results, values)
    if shards:
        results, values = (unwrap(list(map(place_like, *x))) for x in ((results, update_specs), (values, state_specs)))
    frozen = {i for i in indices if step.updates[i] is None}
    for leaf, update in zip(phase.leaves, results, strict=True):
        if leaf.index not in frozen:  # a copy, so that the kernels get ordinary memory whatever the function returned
            step.updates[leaf.index] = update.to(update.dtype if update.dtype in DTYPES else leaf.work_dtype, copy=True)
    for slot, value in zip(phase.slots, values, strict=True):
        if step.plan.slots[slot].leaf not in frozen:
            step.store(slot, value.to(step.state[slot].device, copy=not step.in_place))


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
