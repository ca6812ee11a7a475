"""Refuses trees and states that do not fit each other or the plan, before anything is written."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import optree
import torch
from torch import Tensor

from ..modes import is_plain
from ..plan.layout import Layout
from ..plan.plan import Call, Plan
from ..plan.state import FORMAT_KEY
from ..plan.tree import DTYPES, Leaf
from ..sharding.dtensor import layout_of, on_same_mesh, placed_alike, spec_of, spell
from .memory import (
    Extents,
    InPlaceCheck,
    LogExtents,
    Overwrite,
    check_writable,
    fallback_reason,
    has_address,
    unbatched,
)
from .offload import host_slots
from .signature import Form

type Target = Literal["grads", "params"] | None
"""What a call writes into, beside the state. A pure one writes into neither."""

_FIX = "Pass the state that this chain's init() made for these parameters."


def check_tensor(tree_name: str, path: str, value: object) -> None:
    where = f"{tree_name} leaf {path!r}"
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{where} is a {type(value).__name__}, not a tensor. "
            "Pass a pytree of tensors, such as dict(model.named_parameters())."
        )
    if value.layout != torch.strided:
        raise TypeError(f"{where} is sparse. Call .to_dense() on it, or build the embedding with sparse=False.")
    if value.is_complex():
        raise TypeError(f"{where} is complex ({value.dtype}). Pass torch.view_as_real() of it.")
    if value.dtype not in DTYPES:
        raise TypeError(
            f"{where} has dtype {value.dtype}, which cannot be optimized. "
            "Leave it out of the tree, or cast it to float16, bfloat16, float32 or float64."
        )


def describe(tree_name: str, paths: Sequence[str], values: Sequence[Any]) -> list[Leaf]:
    """The tensors among `values`; `Leaf.index` counts those alone."""
    leaves: list[Leaf] = []
    layouts: dict[Any, Layout | None] = {}
    for path, value in zip(paths, values, strict=True):
        if value is not None:
            check_tensor(tree_name, path, value)
            layout = layout_of(f"{tree_name} leaf {path!r}", value, layouts)
            spec, device = spec_of(value), value.device
            if on_host := spec is not None and device.type == "cpu" and spec.mesh.device_type == "cuda":
                device = torch.device("cuda", torch.cuda.current_device())
            leaves.append(Leaf(len(leaves), path, value.shape, value.dtype, device, layout, spec is not None, on_host))
    return leaves


def check_untied(paths: Sequence[str], params: Sequence[Any]) -> None:
    def identity(param: Tensor) -> object:
        """`state_dict()` and `detach()` give tied weights two objects over one memory."""
        in_memory = is_plain(()) and not fallback_reason(param) and param.data_ptr()
        return (param.device, param.data_ptr(), param.shape, param.stride()) if in_memory else id(param)

    seen: dict[object, str] = {}
    for path, param in zip(paths, params, strict=True):
        if param is not None and (first := seen.setdefault(identity(param), path)) != path:
            raise ValueError(
                f"params leaves {first!r} and {path!r} are the same tensor, and whether their gradients "
                "add up cannot be known. Keep one of them, as dict(model.named_parameters()) does."
            )


def match(
    tree_name: str, paths: Sequence[str], values: Sequence[Any], param_paths: Sequence[str], params: Sequence[Any]
) -> list[int]:
    """For each entry of `params`, the position of its counterpart in `values`, which is None or fits it."""
    position = {path: i for i, path in enumerate(paths)}
    for path in sorted(position.keys() ^ set(param_paths)):
        has, lacks = (tree_name, "params") if path in position else ("params", tree_name)
        raise ValueError(
            f"{has} has a leaf {path!r} and {lacks} does not. "
            f"Give both trees the same structure, with None in {tree_name} for a parameter to leave alone."
        )
    for path, param in zip(param_paths, params, strict=True):
        value = values[position[path]]
        if value is None:
            continue
        check_tensor(tree_name, path, value)
        if param is None:
            raise ValueError(f"{tree_name} leaf {path!r} is a tensor but its parameter is None. Make both None.")
        if value.shape != param.shape or value.device != param.device:
            raise ValueError(
                f"{tree_name} leaf {path!r} is {tuple(value.shape)} on {value.device} but its parameter is "
                f"{tuple(param.shape)} on {param.device}. Give it the parameter's shape and device."
            )
        if not on_same_mesh(spec_of(value), spec_of(param)):
            raise ValueError(
                f"{tree_name} leaf {path!r} is {spell(spec_of(value))} but its parameter is {spell(spec_of(param))}. "
                "Put both on one mesh."
            )
    return [position[path] for path in param_paths]


def locate_slots(plan: Plan, spec: optree.PyTreeSpec, values: Sequence[Any], unseen: Collection[str]) -> list[int]:
    """Each slot's position in the flattened state. Entries for the `unseen` paths are let through."""
    position = {key: i for i, key in enumerate(spec.paths())}
    if FORMAT_KEY not in position:
        versions = [key[-1] for key in position if key[:1] == FORMAT_KEY[:1]]
        if versions:
            raise ValueError(f"the state has format {versions[0]}, from a newer dmuon_fx. Upgrade the package.")
        raise ValueError(f"the second argument is not a dmuon_fx state; the order is (grads, state, params). {_FIX}")
    on_host = host_slots(plan)
    for i, slot in enumerate(plan.slots):
        if slot.key not in position:
            raise ValueError(f"{_spell(slot.key)} is missing: the state is from another chain or tree. {_FIX}")
        value = values[position[slot.key]]
        if not isinstance(value, Tensor) or value.shape != slot.shape:
            found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
            raise ValueError(f"{_spell(slot.key)} {found}, not a tensor of shape {tuple(slot.shape)}. {_FIX}")
        if value.device != slot.device and not (i in on_host and value.is_cpu):
            raise ValueError(
                f"{_spell(slot.key)} is on {value.device} but belongs on {slot.device}. "
                "Move the state with the parameters: optree.tree_map(lambda t: t.to(device), state)."
            )
        if value.dtype == torch.float16 != slot.dtype:
            raise ValueError(
                f"{_spell(slot.key)} has dtype torch.float16, in which small moments become zero. "
                f"Save and load the state as {slot.dtype}, or start a new one."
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
        with_owners = slot.block and slot.leaf is not None and plan.leaves[slot.leaf].layout  # `Shards` checks those
        if not (i in opaque or with_owners) and not placed_alike(spec_of(value), wanted):
            raise ValueError(
                f"{_spell(slot.key)} is {spell(spec_of(value))} but should be {spell(wanted)}. Call init() after "
                "sharding the model, and load a checkpoint into that state with torch.distributed.checkpoint."
            )


def _spell(key: tuple[Any, ...]) -> str:
    return "state" + "".join(f"[{part!r}]" for part in key)


class StepMemory:
    """Checks the memory of each step of one binding. The lists hold local tensors, by leaf and by slot."""

    def __init__(self, plan: Plan, grads: Sequence[Form | None], moving: Sequence[int]) -> None:
        self._plan, self._grads, self._moving = plan, grads, [plan.leaves[i] for i in moving]
        self._pure: list[Extents] | None = None
        self._in_place: dict[Target, InPlaceCheck] = {}
        self._early: Extents | None = None

    def check_pure(self, grads: list[Any], params: list[Any], state: list[Any], batched: bool) -> None:
        if batched:
            grads, params, state = (list(map(unbatched, values)) for values in (grads, params, state))
        if self._pure is None:
            self._pure = self._extents(None, params, state)
        _, located, _ = map(Extents.locate, self._pure, (grads, params, state))
        if located.has_duplicates:
            check_untied([leaf.path for leaf in self._plan.leaves], params)

    def check_for_early_reads(self, target: Target, grads: list[Any], state: list[Any]) -> bool:
        """Checks only what the plan's early reads touch, if that is enough to launch them. Says whether it is."""
        if self._early is None or not (check := self._in_place.get(target)):
            return False
        (check.written[0] if target == "grads" else check.read).locate(grads)
        self._early.locate(state)
        return True

    def check_in_place(self, target: Target, grads: list[Any], params: list[Any], state: list[Any]) -> Overwrite:
        if target not in self._in_place:
            of_grads, of_params, of_state = self._extents(target, params, state)
            written, read = (of_grads, of_params) if target == "grads" else (of_params, of_grads)
            of_logs = extents_of(self._slots(self._plan.logs, state), LogExtents)
            self._early, self._in_place[target] = (
                self._early_state(state),
                InPlaceCheck([written, of_state, of_logs], read),
            )
        try:
            if target == "grads":
                return self._in_place[target]((grads, state, state), params)
            return self._in_place[target]((params, state, state), grads)
        except ValueError:
            if params:  # tied weights get their own message
                check_untied([leaf.path for leaf in self._plan.leaves], params)
            raise

    def _early_state(self, state: Sequence[Tensor]) -> Extents | None:
        """The early reductions' own. None if there are none, or if they read more than that and the gradients."""
        reads = self._plan.early
        if not (reads and all(read.sums_only_gradients for read in reads)):
            return None
        families = (family for read in reads for reduce in read.reductions for family in reduce.families)
        own = {i for family in families for field in family.slots.values() for i in field}
        return extents_of(self._slots(own - self._plan.logs, state))

    def _slots(self, slots: Iterable[int], state: Sequence[Tensor]) -> dict[int, tuple[str, Tensor]]:
        return {i: (_spell(self._plan.slots[i].key), state[i]) for i in sorted(slots)}

    def _extents(self, target: Target, params: Sequence[Tensor], state: Sequence[Tensor]) -> list[Extents]:
        forms = [(leaf, self._grads[leaf.index]) for leaf in self._plan.active]
        grads = {leaf.index: (f"grads leaf {leaf.path!r}", form.placeholder()) for leaf, form in forms if form}
        moving = {x.index: (f"params leaf {x.path!r}", params[x.index]) for x in self._moving} if params else {}
        slots = self._slots(range(len(state)), state)
        if target:
            for name, x in (*(grads if target == "grads" else moving).values(), *slots.values()):
                check_writable(name, x)
            slots = {i: x for i, x in slots.items() if i not in self._plan.logs}
        addressed = {leaf.index: grads[leaf.index] for leaf, form in forms if form and form.has_address}
        return [Extents(addressed), extents_of(moving), extents_of(slots)]


def extents_of(named: Mapping[int, tuple[str, Tensor]], kind: type[Extents] = Extents) -> Extents:
    return kind({i: (name, x) for i, (name, x) in named.items() if has_address(x)})
