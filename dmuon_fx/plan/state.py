"""The optimizer state: nested dicts of tensors, laid out as `state[stage name][field][parameter path]`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from .matrices import Block
from .plan import Call, Plan, Slot
from .stages import Matrixwise, Opaque, Stage
from .tree import Leaf, leaf_paths

type State = dict[str, Any]

# The version is a key, not a value, so that it can be checked under vmap and without waiting for a device.
FORMAT_KEY = ("format", "v1")
# Present if a routing chose how some leaf is read as matrices. A state without it goes on with the default views.
_VIEWS_KEY = ("format", "views")


class Slots:
    """Collects the state's tensors while a chain is planned."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.all = [Slot(key, torch.Size(), torch.int64, device) for key in (FORMAT_KEY, ("count",), ("skipped",))]
        self._positions: dict[tuple[str, ...], int] = {slot.key[:1]: -1 for slot in self.all}

    def add(
        self,
        position: int,
        stage: Stage,
        field: str,
        path: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        leaf: int | None,
    ) -> int:
        if (stage.name,) in self._positions or self._positions.setdefault((stage.name, path), position) != position:
            raise ValueError(
                f"two things would keep state for {path!r} under the name {stage.name!r}. Give a stage another name=."
            )
        self.all.append(Slot((stage.name, field, path), torch.Size(shape), dtype, self._device, leaf=leaf))
        return len(self.all) - 1

    def _beside(
        self, position: int, stage: Stage, field: str, leaf: Leaf, shape: Sequence[int], dtype: torch.dtype, **more: Any
    ) -> int:
        slot = self.add(position, stage, field, leaf.path, shape, dtype, leaf.index)
        self.all[slot] = replace(self.all[slot], device=leaf.device, **more)
        return slot

    def like(self, position: int, stage: Stage, field: str, leaf: Leaf, dtype: torch.dtype | None) -> int:
        return self._beside(position, stage, field, leaf, leaf.shape, dtype or leaf.work_dtype, like=leaf.index)

    def counter(self, position: int, stage: Stage, leaf: Leaf) -> int:
        return self._beside(position, stage, "count", leaf, (), torch.int64)

    def mark_routed_views(self) -> None:
        if self._positions.setdefault(_VIEWS_KEY, len(self.all)) == len(self.all):
            self.all.append(replace(self.all[0], key=_VIEWS_KEY))

    def of_matrices(
        self, position: int, stage: Matrixwise, leaf: Leaf, blocks: Sequence[Block]
    ) -> tuple[dict[str, int], ...]:
        """Blocks may differ in shape, so where a leaf has several, their numbers end the fields' names."""
        slots: tuple[dict[str, int], ...] = tuple({} for _ in blocks)
        for block in blocks if stage.init else ():
            first = partial(_matrix_state, stage, block)
            for name, value in first(torch.device("meta")).items():
                field = name if len(blocks) == 1 else f"{name}_{block.number}"
                dtype = leaf.work_dtype if value.is_floating_point() else value.dtype
                initial = partial(lambda first, name: first(leaf.device)[name], first, name)
                shape = (block.count, *value.shape)
                slots[block.number][name] = self._beside(
                    position, stage, field, leaf, shape, dtype, block=block, initial=initial
                )
        return slots

    def of_opaque(
        self, position: int, stage: Opaque, leaves: Sequence[Leaf], tree: optree.PyTreeSpec
    ) -> tuple[tuple[int, ...], optree.PyTreeSpec]:
        state = stage.init(tree.unflatten(leaf.placeholder().to(leaf.work_dtype) for leaf in leaves))
        values, state_tree = optree.tree_flatten(state)
        owners, slots = _owners(state_tree, tree, leaves), []
        for path, value, owner in zip(leaf_paths(state_tree), map(torch.as_tensor, values), owners, strict=True):
            slots.append(
                self.add(position, stage, "state", path, value.shape, value.dtype, owner.index if owner else None)
            )
            if owner:
                like = owner.index if value.shape == owner.shape else None
                self.all[-1] = replace(self.all[-1], device=owner.device, like=like)
        return tuple(slots), state_tree


def _matrix_state(stage: Matrixwise, block: Block, device: torch.device) -> dict[str, Tensor]:
    assert stage.init
    with device:
        state = stage.init(block.rows, block.cols)
        if not isinstance(state, Mapping):
            raise ValueError(f"state= of matrixwise stage {stage.name!r} must return a dict from names to tensors.")
        return {name: torch.as_tensor(value) for name, value in state.items()}


def _owners(state: optree.PyTreeSpec, tree: optree.PyTreeSpec, leaves: Sequence[Leaf]) -> Iterator[Leaf | None]:
    """For each tensor of an opaque state, the leaf that it belongs to.

    That is read from the innermost part of the state that has the tree's structure, or is a list with an item for each
    leaf, or a dict by path.
    """
    inner = [owner for child in state.children() for owner in _owners(child, tree, leaves)]
    by_path = {leaf.path: leaf for leaf in leaves}
    if state.is_leaf():
        yield leaves[0] if tree.is_leaf() else None
    elif any(inner):
        yield from inner
    elif tree.is_prefix(state) or (state.type is list and state.num_children == len(leaves)):
        parts: Any = state.unflatten(range(state.num_leaves))
        parts = tree.flatten_up_to(parts) if tree.is_prefix(state) else parts
        owners = {i: leaf for leaf, part in zip(leaves, parts, strict=True) for i in optree.tree_leaves(part)}
        yield from (owners[i] for i in range(state.num_leaves))
    else:
        yield from (by_path.get(str(path[0])) for path in state.paths())


def initial_state(plan: Plan, params: Sequence[Tensor], ready: Mapping[int, Tensor] | None = None) -> State:
    """`ready` has the tensors of some slots, by their places."""
    made = dict(ready or {})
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
        branch[slot.key[-1]] = made[i] if i in made else _first_value(slot, params)
    return state


def _first_value(slot: Slot, params: Sequence[Tensor]) -> Tensor:
    if slot.like is not None:
        return torch.zeros_like(params[slot.like], dtype=slot.dtype)
    value = torch.zeros(slot.shape, dtype=slot.dtype, device=slot.device)
    return value.copy_(slot.initial()) if slot.initial else value
