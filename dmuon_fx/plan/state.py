"""The optimizer state: nested dicts of tensors, laid out as `state[stage name][field][parameter path]`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from .plan import Call, Plan, Slot

State: TypeAlias = dict[str, Any]

# The version is a key, not a value, so that it can be checked under vmap and without waiting for a device.
FORMAT_KEY = ("format", "v1")


def counter_slots(device: torch.device) -> list[Slot]:
    return [Slot(key, torch.Size(), torch.int64, device) for key in (FORMAT_KEY, ("count",), ("skipped",))]


def initial_state(plan: Plan, params: Sequence[Tensor]) -> State:
    made: dict[int, Tensor] = {}
    for call in plan.phases:
        if isinstance(call, Call):
            wide = (params[leaf.index].to(leaf.work_dtype) for leaf in call.leaves)
            values = optree.tree_leaves(call.stage.init(call.tree.unflatten(wide)))
            for i, value in zip(call.slots, values, strict=True):
                made[i] = torch.as_tensor(value, device=plan.slots[i].device).clone()
    state: State = {}
    for i, slot in enumerate(plan.slots):
        branch = state
        for key in slot.key[:-1]:
            branch = branch.setdefault(key, {})
        if i in made:
            branch[slot.key[-1]] = made[i]
        elif slot.like is None:
            branch[slot.key[-1]] = torch.zeros(slot.shape, dtype=slot.dtype, device=slot.device)
        else:
            branch[slot.key[-1]] = torch.zeros_like(params[slot.like], dtype=slot.dtype)
    return state
