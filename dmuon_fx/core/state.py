"""The optimizer state: nested dicts of tensors, laid out as `state[stage name][field][parameter path]`."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from ..sharding.dtensor import placed_alike, spec_of, spell
from .plan import Call, Plan, Slot

State: TypeAlias = dict[str, Any]

# The version is a key, not a value, so that it can be checked under vmap and without waiting for a device.
_FORMAT_KEY = ("format", "v1")
_FIX = "Pass the state that this chain's init() made for these parameters."


def counter_slots(device: torch.device) -> list[Slot]:
    return [Slot(key, torch.Size(), torch.int64, device) for key in (_FORMAT_KEY, ("count",), ("skipped",))]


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


def locate_slots(plan: Plan, spec: optree.PyTreeSpec, values: Sequence[Any], unseen: Collection[str]) -> list[int]:
    """Each slot's position in the flattened state. Entries for the `unseen` paths are let through."""
    position = {key: i for i, key in enumerate(spec.paths())}
    if _FORMAT_KEY not in position:
        versions = [key[-1] for key in position if key[:1] == _FORMAT_KEY[:1]]
        if versions:
            raise ValueError(f"the state has format {versions[0]}, from a newer dmuon_fx. Upgrade the package.")
        raise ValueError(f"the second argument is not a dmuon_fx state; the order is (grads, state, params). {_FIX}")
    for slot in plan.slots:
        if slot.key not in position:
            raise ValueError(f"{_spell(slot.key)} is missing: the state is from another chain or tree. {_FIX}")
        value = values[position[slot.key]]
        if not isinstance(value, Tensor) or value.shape != slot.shape:
            found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
            raise ValueError(f"{_spell(slot.key)} {found}, not a tensor of shape {tuple(slot.shape)}. {_FIX}")
        if value.device != slot.device:
            raise ValueError(
                f"{_spell(slot.key)} is on {value.device} but belongs on {slot.device}. "
                "Move the state with the parameters: optree.tree_map(lambda t: t.to(device), state)."
            )
        if value.is_floating_point() != slot.dtype.is_floating_point:
            raise ValueError(f"{_spell(slot.key)} has dtype {value.dtype}. Cast it back to {slot.dtype}.")
    for key in sorted(position.keys() - {slot.key for slot in plan.slots}, key=str):
        if not (unseen and (key[-1] in unseen or key[-2:-1] in (("norm",), ("coefficient",)))):
            raise ValueError(f"{_spell(key)} belongs to no stage here: the state is from another chain or tree. {_FIX}")
    return [position[slot.key] for slot in plan.slots]


def check_placements(plan: Plan, state: Sequence[Tensor], params: Sequence[Tensor]) -> None:
    opaque = {i for phase in plan.phases if isinstance(phase, Call) for i in phase.slots}
    for i, (slot, value) in enumerate(zip(plan.slots, state, strict=True)):
        wanted = None if slot.like is None else spec_of(params[slot.like])
        if i not in opaque and not placed_alike(spec_of(value), wanted):
            raise ValueError(
                f"{_spell(slot.key)} is {spell(spec_of(value))} but should be {spell(wanted)}. Call init() after "
                "sharding the model, and load a checkpoint into that state with torch.distributed.checkpoint."
            )


def _spell(key: tuple[Any, ...]) -> str:
    return "state" + "".join(f"[{part!r}]" for part in key)
