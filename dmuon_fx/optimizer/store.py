"""A chain's state, kept as torch.optim keeps it: a flat dict of tensors for each parameter."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, getitem, is_
from typing import Any

import torch
from torch import Tensor

from ..cache import are_same
from ..plan.state import State
from ..plan.tree import flatten
from ..runtime import call
from ..runtime.binding import Binding, FlatCall
from ..runtime.transform import Transform
from ..sharding.dtensor import any_dtensor, spec_of, unwrap
from ..sharding.shards import share_failure
from .contents import SHARED, Contents, Entry, check_belongs, copy_state, places_in
from .grouped import GroupedChain
from .groups import Group, named_params, paths_of

_traits = attrgetter("__class__", "shape", "dtype", "device", "requires_grad")
_grad, _requires_grad = attrgetter("grad"), attrgetter("requires_grad")


class Store:
    """Allocates the state when it is first needed, and lays it out anew when the parameters change.

    The entries are the only holders of the parameters' state, so trainers can move, replace or offload it there.
    """

    def __init__(self, tx: Transform) -> None:
        self.tx = tx
        self.by_param: defaultdict[Tensor, Entry] = defaultdict(dict)
        self.shared: Entry = {}
        """The chain's own state, such as its step count. Resetting a parameter's entry leaves it alone."""
        self.known: dict[str, Tensor] = {}
        """The parameters that `by_param` was laid out for, by name."""
        self.used = False
        """Whether the state has seen a step, here or before it was saved."""
        self._exposed = False
        self._layout: Layout | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_layout": None}

    def expose(self, groups: Sequence[Group]) -> defaultdict[Tensor, Entry]:
        """The entries, for a caller who may change them. One that was removed comes back with the next step."""
        self._exposed = True
        if not (self.by_param and self._layout and self._layout.fits(groups)):
            try:
                self._lay_out(groups)
            except ValueError:  # the step raises it; the caller may be here to delete the entry at fault
                if not self.by_param:
                    raise
        return self.by_param

    def gather(self, groups: Sequence[Group]) -> tuple["Layout", list[Tensor]]:
        """The whole state, in the order of its tree."""
        layout = self._layout
        if layout is None or not layout.fits(groups) or (state := layout.gather(self.by_param)) is None:
            layout = self._lay_out(groups)
            state = layout.tensors()
        return layout, state

    def step_(self, groups: Sequence[Group]) -> None:
        with torch.no_grad():
            try:
                layout, flat = self._as_in_last_step(groups) or self._checked(groups)
                hyper = layout.chain.hyper(groups)
            except Exception as error:  # other ranks would wait for this one
                share_failure(self.tx.nodes, [param for group in groups for param in group["params"]], error)
                raise
            self.used, self._exposed = True, False
            call.run_flat(flat, hyper, "params")

    def _as_in_last_step(self, groups: Sequence[Group]) -> tuple["Layout", FlatCall] | None:
        """Finding the same binding again shows that the parameters are as they were, so they are checked only once."""
        layout = self._layout
        if self._exposed or not (layout and layout.has_members(groups) and (state := layout.gather(self.by_param))):
            return None
        binding = (flat := layout.call(state)).earlier_binding()
        if not binding or not (binding is layout.binding or layout.fits(groups)):
            return None
        layout.binding = binding
        return layout, flat

    def _checked(self, groups: Sequence[Group]) -> tuple["Layout", FlatCall]:
        layout, state = self.gather(groups)
        if self._exposed and not layout.is_as_made(state):  # as when Lightning moves every entry to the device
            layout = self._lay_out(groups)
            state = layout.tensors()
        return layout, layout.call(state)

    def nested(self, groups: Sequence[Group]) -> State:
        layout, state = self.gather(groups)
        return layout.state_tree.unflatten(state)  # type: ignore[return-value]

    def to_save(self, groups: Sequence[Group]) -> tuple[dict[str, Entry], Entry]:
        """The entries by name, and the chain's own state.

        Before its first use that is a fresh state, since dcp.load fills only the tensors that a state dict holds.
        It is not kept, so that loading it later restarts the run, as in torch.optim.
        """
        if self.by_param or self.shared:
            layout = self.gather(groups)[0]
        elif _awaits_sharding(list(named_params(groups).values())):
            return {}, {}
        else:
            layout = Layout(self.tx, groups, {})
        return layout.entries, layout.shared

    def load(self, tx: Transform, groups: Sequence[Group], saved: Contents) -> None:
        """Take copies of what was saved, and go on with `tx`. On an error nothing has changed."""
        if not (saved.shared or saved.entries):
            self.by_param.clear()
            self.tx, self.shared, self.known, self.used, self._layout = tx, {}, {}, False, None
            return
        layout, is_current = self._layout, tx.nodes == self.tx.nodes
        # In place where possible: no second copy of the state, and captured graphs stay valid.
        if not (is_current and layout and layout.fits(groups) and layout.is_replaced_by(saved, self.by_param)):
            layout = Layout(tx, groups, saved.entries)
        check_belongs(tx, layout.places, saved)
        copy_state(zip(layout.places, layout.tensors(), map(saved.find, layout.places), strict=True))
        self.tx, self.used = tx, bool(saved.shared.get("count", 1))
        self.install(layout)

    def install(self, layout: "Layout") -> None:
        self.known, self.shared, self._layout = layout.named, layout.shared, layout
        self.by_param.clear()
        self.by_param.update((layout.named[name], entry) for name, entry in layout.entries.items())

    def _lay_out(self, groups: Sequence[Group]) -> "Layout":
        """An entry follows its tensor to a new name, and its name to a new tensor."""
        named = named_params(groups)
        holders = {name: p if p in self.by_param else self.known.get(name, p) for name, p in named.items()}
        entries = {name: entry for name, p in holders.items() if (entry := self.by_param.get(p))}
        old = Contents.of(entries, self.shared)
        layout = Layout(self.tx, groups, entries)
        check_belongs(self.tx, layout.places, old)
        copies = []
        for place, holder, new in zip(layout.places, layout.holders, layout.tensors(), strict=True):
            value = old.find(place)
            if not isinstance(value, Tensor):
                copies.append((place, new, value))
            elif _form(value) == _form(new) and value.stride() == new.stride():
                holder[place.field] = value
            elif not value.is_meta and (self.used or value.shape == new.shape):  # else it holds nothing yet
                copies.append((place, new, value))
        copy_state(copies)
        layout.lend_large_state()
        self.install(layout)
        return layout


class Layout:
    """A fresh state for the parameters that train or are among `kept`, and where each of its tensors lies."""

    def __init__(self, tx: Transform, groups: Sequence[Group], kept: Mapping[str, Any]) -> None:
        self.named = named = named_params(groups)
        for name in (name for name, param in named.items() if getattr(param, "_fsdp_flattened", False)):
            raise ValueError(f"FSDP1 has flattened {name!r}, so its matrix is lost. Use FSDP2's fully_shard.")
        self._members = [(list(group["params"]), list(group["param_names"])) for group in groups]
        self._params, self._traits = list(named.values()), list(map(_traits, named.values()))
        self.binding: Binding | None = None
        """That of a step for which the parameters were as they are here."""
        tree = trainable(named, kept)
        self._idle = [named[name] for name, param in tree.items() if param is None]
        self.leaves, self.tree = flatten(tree)
        self._in_tree_order = flatten(named)[0]
        self.chain = GroupedChain(tx, groups)

        state, self.state_tree = flatten(self.chain.tx.init(tree))
        self._forms = list(map(_form, state))
        self.entries: dict[str, Entry] = {name: {} for name, param in tree.items() if param is not None}
        self.shared: Entry = {}
        name_of = {path: name for name, path in paths_of(named).items() if name in self.entries}
        # The plan also knows who owns state whose keys do not say, such as a list with an item for each leaf.
        plan = self.chain.tx.plan(tree)
        owners = {".".join(x.key): name_of[plan.leaves[x.leaf].path] for x in plan.slots if x.leaf is not None}
        self.places = [x._replace(owner=x.owner or owners.get(x.key)) for x in places_in(self.state_tree, name_of)]
        self.holders = [self.shared if place.owner is None else self.entries[place.owner] for place in self.places]
        self._fields = [place.field for place in self.places]
        for holder, field, value in zip(self.holders, self._fields, state, strict=True):
            holder[field] = value
        self.lend_large_state()

    def lend_large_state(self) -> None:
        """Checkpoints take large tensors only from entries, so one entry shows those that belong to no parameter."""
        # set_optimizer_state_dict drops the entries of parameters that need no gradient.
        for name in sorted(self.entries, key=lambda name: (not self.named[name].requires_grad, name))[:1]:
            self.entries[name] |= {SHARED + key: value for key, value in self.shared.items() if is_large(value)}

    def has_members(self, groups: Sequence[Group]) -> bool:
        """Whether the groups have the same parameters, and those that were left out are still frozen."""
        if len(groups) != len(self._members):
            return False
        for group, (params, names) in zip(groups, self._members, strict=True):
            if not are_same(group["params"], params) or group.get("param_names") != names:
                return False
        return not any(map(_requires_grad, self._idle)) and all(map(is_, map(_grad, self._idle), repeat(None)))

    def fits(self, groups: Sequence[Group]) -> bool:
        """Whether the parameters are as they were."""
        return self.has_members(groups) and _read(_traits, self._params) == self._traits

    def call(self, state: list[Tensor]) -> FlatCall:
        grads = _read(_grad, self._in_tree_order), self.tree
        return FlatCall(self.chain.tx.nodes, grads, (state, self.state_tree), (self.leaves, self.tree))

    def tensors(self) -> list[Tensor]:
        return list(map(getitem, self.holders, self._fields))

    def gather(self, by_param: Mapping[Tensor, Entry]) -> list[Tensor] | None:
        """None if an entry was removed, replaced or cleared, as is done to restart a parameter."""
        if len(by_param) < len(self.entries) or not all(map(is_, by_param.values(), self.entries.values())):
            return None
        try:
            return self.tensors()
        except KeyError:
            return None

    def is_as_made(self, state: Sequence[Tensor]) -> bool:
        return all(isinstance(value, Tensor) for value in state) and list(map(_form, state)) == self._forms

    def is_replaced_by(self, saved: Contents, by_param: Mapping[Tensor, Entry]) -> bool:
        """Whether `saved` has a value for each tensor here, and none for another parameter."""
        state = self.gather(by_param)
        covered = saved.entries.keys() <= self.entries.keys() and all(saved.find(x) is not None for x in self.places)
        return covered and state is not None and self.is_as_made(state)


def trainable(named: Mapping[str, Tensor], kept: Mapping[str, Any]) -> dict[str, Tensor | None]:
    """The tree that the chain gets: None for a frozen parameter, unless it has state to keep."""
    return {name: p if p.requires_grad or p.grad is not None or name in kept else None for name, p in named.items()}


def is_large(value: Tensor) -> bool:
    """Whether a tensor of the chain's own state is unfit to be saved as text."""
    return value.numel() > 1024 or spec_of(value) is not None


def _awaits_sharding(params: Sequence[Tensor]) -> bool:
    """accelerate moves a state dict to the device before FSDP2 shards the model, when the whole state may not fit."""
    is_fsdp = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return any(param.is_meta for param in params) or (is_fsdp and not any_dtensor(params))


def _read(attributes: Callable[[Tensor], Any], params: Sequence[Tensor]) -> list[Any]:
    """A DTensor's attributes take half the time without the look-up of __torch_function__."""
    with torch._C.DisableTorchFunctionSubclass():
        return list(map(attributes, params))


def _form(value: Tensor) -> tuple[Any, ...]:
    spec = spec_of(value)
    is_pinned = value.is_cpu and torch.cuda.is_initialized() and unwrap([value])[0].is_pinned()
    return value.shape, value.dtype, value.device, is_pinned, spec and (spec.mesh, spec.placements)
