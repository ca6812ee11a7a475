"""The state of a matrixwise stage, which lives with the matrices' owners.

A block's state `[matrices, ...]` is a DTensor, cut on its first dimension over a mesh of just its owners, so that a
distributed checkpoint can load it on any other layout. That mesh has no process group. `init` chooses the owners, and
from then on the state itself says who they are.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..plan.layout import Layout
from ..plan.matrices import Block
from ..plan.plan import Plan, Slot
from .costs import flops
from .dtensor import spec_of, spell, unwrap

type Owners = Mapping[int, tuple[int, ...]]
"""By slot, the global ranks that hold equal parts of it, in order."""


def owned_state(plan: Plan) -> dict[int, Tensor]:
    """By slot, the first value of each that lives with owners."""
    if not (owners := choose_owners(plan)):
        return {}
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    mesh_of = cache(lambda device, ranks: DeviceMesh(device, ranks, _init_backend=False))
    made: dict[int, Tensor] = {}
    for i, slot, layout in _owned_slots(plan):
        local = torch.empty(_local_shape(slot, layout, owners[i]), dtype=slot.dtype, device=slot.device)
        if len(local) and slot.initial:
            local.copy_(slot.initial())
        meta = TensorMeta(slot.shape, torch.empty(slot.shape, device="meta").stride(), slot.dtype)
        spec = DTensorSpec(mesh_of(slot.device.type, owners[i]), (Shard(0),), meta)
        made[i] = DTensor(local, spec, requires_grad=False)
    return made


def choose_owners(plan: Plan) -> Owners:
    """The costliest block goes first, in as many equal parts as there can be, each to a different rank."""
    blocks: dict[tuple[str, int | None, Block, Layout], list[int]] = defaultdict(list)
    for i, slot, layout in _owned_slots(plan):
        assert slot.block
        blocks[slot.key[0], slot.leaf, slot.block, layout].append(i)
    loads: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}
    owners: dict[int, tuple[int, ...]] = {}
    for (stage, _, block, layout), slots in sorted(blocks.items(), key=lambda item: -flops(item[0][2])):
        load = loads.setdefault((stage, layout.group.ranks), np.zeros(len(layout.group)))
        ranks = max(count for count in range(1, min(block.parts, len(load)) + 1) if block.parts % count == 0)
        chosen: list[int] = []
        for part in block.split(block.count // ranks):
            corners, shapes = layout.boxes
            is_whole = (corners[:, 0] <= part.start) & (part.stop <= corners[:, 0] + shapes[:, 0])
            is_whole &= (shapes[:, 1:] == layout.shape[1:]).all(1)
            # A rank that holds all of the part keeps it, and it then makes no trip.
            chosen.append(int(np.lexsort((load, ~is_whole, np.isin(range(len(load)), chosen)))[0]))
            load[chosen[-1]] += flops(part)
        owners |= dict.fromkeys(slots, tuple(layout.group.ranks[place] for place in chosen))
    return owners


def read_owners(plan: Plan, state: Sequence[Any]) -> Owners:
    """From the state's tensors, in the order of the plan's slots."""
    owners, by_block = {}, dict[object, tuple[int, ...]]()
    for i, slot, layout in _owned_slots(plan):
        assert slot.block
        spec = spec_of(state[i])
        ranks = owners[i] = tuple(spec.mesh.mesh.flatten().tolist()) if spec else ()
        if not (
            ranks
            and len(spec.placements) == 1
            and spec.placements[0].is_shard(0)
            and set(ranks) <= set(layout.mesh_ranks)
            and slot.block.parts % len(ranks) == 0
            and by_block.setdefault((slot.key[0], slot.leaf, slot.block), ranks) == ranks
            and unwrap([state[i]])[0].shape == _local_shape(slot, layout, ranks)
        ):
            raise ValueError(
                f"the state {'.'.join(slot.key)} is {spell(spec)}, and not this rank's part of what its matrices' "
                "owners hold. Call init() after sharding the model, and load a checkpoint into that state with "
                "torch.distributed.checkpoint."
            )
    return owners


def _owned_slots(plan: Plan) -> Iterator[tuple[int, Slot, Layout]]:
    for i, slot in enumerate(plan.slots):
        if slot.block and slot.leaf is not None and (layout := plan.leaves[slot.leaf].layout):
            yield i, slot, layout


def _local_shape(slot: Slot, layout: Layout, owners: tuple[int, ...]) -> tuple[int, ...]:
    is_owner = layout.group.ranks[layout.group.me] in owners
    return (slot.shape[0] // len(owners) * is_owner, *slot.shape[1:])
