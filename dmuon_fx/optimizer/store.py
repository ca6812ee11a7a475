"""A chain's state, kept as torch.optim keeps it: a flat dict of tensors for each parameter."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter, getitem, is_
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..plan.compensation import COMPENSATION
from ..plan.state import State
from ..plan.tree import flatten, leaf_paths
from ..runtime import call
from ..runtime.signature import Signature
from ..runtime.transform import Transform
from ..sharding.dtensor import any_dtensor
from ..sharding.fill import fill_
from .groups import Branch, Group, GroupedChain

Entry: TypeAlias = dict[str, Any]

# The keys of what belongs to no parameter, such as the step count. One parameter's entry carries them.
_SHARED = "chain."

_traits = attrgetter("dtype", "device", "requires_grad")
_grad = attrgetter("grad")


class Store:
    """Allocates the state when it is first needed, and lays it out anew when the parameters change.

    The entries are the only holders of the tensors, so trainers can move, replace or offload them there.
    """

    def __init__(self, tx: Transform) -> None:
        self.tx = tx
        self.branches: list[Branch] = []
        self.by_param: defaultdict[Tensor, Entry] = defaultdict(dict)
        self.known: dict[str, Tensor] = {}
        """The parameters that `by_param` was laid out for, by name."""
        self._layout: _Layout | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_layout": None}

    def follow(self, groups: Sequence[Group]) -> "_Layout":
        params = [param for group in groups for param in group["params"]]
        if self._layout is None or not self._layout.fits(params, self.by_param):
            entries = {name: self.by_param.get(param) for name, param in self.known.items()}
            entries |= {name: self.by_param[param] for name, param in _named(groups).items() if param in self.by_param}
            return self._lay_out(groups, {name: entry for name, entry in entries.items() if entry})
        return self._layout

    def step_(self, groups: Sequence[Group]) -> None:
        layout, state = self._gather(groups)
        grads, params = (list(map(_grad, layout.in_tree_order)), layout.tree), (layout.leaves, layout.tree)
        nodes, hyper = layout.chain.tx.nodes, layout.chain.hyper(groups)
        with torch.no_grad():
            call.run_flat(nodes, hyper, grads, (state, layout.state_tree), params, "params")

    def nested(self, groups: Sequence[Group]) -> State:
        layout, state = self._gather(groups)
        return layout.state_tree.unflatten(state)  # type: ignore[return-value]

    def load(self, groups: Sequence[Group], saved: Mapping[str, Entry]) -> None:
        """Take copies of the entries in `saved`, by parameter name. On an error nothing has changed."""
        if not saved:
            self.by_param.clear()
            self.known, self._layout = {}, None
            return
        if self.by_param:
            self.follow(groups)
        present = {name: self.by_param.get(param, {}) for name, param in _named(groups).items()}
        if all(entry.keys() == saved.get(name, {}).keys() for name, entry in present.items()):
            # In place: no second copy of the state, and captured graphs stay valid.
            _copy([(name, key, entry[key], saved[name][key]) for name, entry in present.items() for key in entry])
        else:
            self._lay_out(groups, saved)

    def _gather(self, groups: Sequence[Group]) -> tuple["_Layout", list[Tensor]]:
        layout = self.follow(groups)
        try:
            return layout, list(map(getitem, layout.holders, layout.fields))
        except KeyError:  # an entry was cleared, to restart its parameter
            self._layout = None
            return self._gather(groups)

    def _lay_out(self, groups: Sequence[Group], old: Mapping[str, Entry]) -> "_Layout":
        layout = _Layout(self.tx, self.branches, groups, old)
        _copy(_carried_over(layout.entries, old))
        self.known, self._layout = _named(groups), layout
        self.by_param.clear()
        self.by_param.update((self.known[name], entry) for name, entry in layout.entries.items())
        return layout


class _Layout:
    """A fresh state for the parameters that train, and where each of its tensors lies among their entries."""

    def __init__(
        self, tx: Transform, branches: Sequence[Branch], groups: Sequence[Group], old: Mapping[str, Entry]
    ) -> None:
        named = _named(groups)
        for name in (name for name, param in named.items() if getattr(param, "_fsdp_flattened", False)):
            raise ValueError(f"FSDP1 has flattened {name!r}, so its matrix is lost. Use FSDP2's fully_shard.")
        self.params, self.traits = list(named.values()), list(map(_traits, named.values()))
        # A quick way to know that the traits are the same. It cannot see whether a DTensor requires grad.
        self.signature = None if any_dtensor(self.params) else Signature(self.params)
        if self.signature:
            self.signature.seal()
        live = {name: p for name, p in named.items() if p.requires_grad or p.grad is not None or name in old}
        self.idle = [param for name, param in named.items() if name not in live]
        tree = {name: live.get(name) for name in named}
        self.leaves, self.tree = flatten(tree)
        self.in_tree_order = flatten(named)[0]
        name_of = dict(zip(leaf_paths(self.tree), self.tree.entries(), strict=True))
        group_of = {name: i for i, group in enumerate(groups) for name in group["param_names"]}
        self.chain = GroupedChain(tx, branches, {path: group_of[name] for path, name in name_of.items()})

        values, self.state_tree = flatten(self.chain.tx.init(tree))
        self.entries: dict[str, Entry] = {name: {} for name in live}
        # set_optimizer_state_dict drops the entries of parameters that need no gradient.
        carrier = min(live, key=lambda name: (not live[name].requires_grad, name), default=None)
        shared = {} if carrier is None else self.entries[carrier]
        self.holders: list[Entry] = []
        self.fields: list[str] = []
        for key, value in zip(self.state_tree.paths(), values, strict=True):
            if len(key) == 3 and name_of.get(key[2]) in live:
                entry, field = self.entries[name_of[key[2]]], ".".join(key[:2])
            else:
                entry, field = shared, _SHARED + ".".join(key)
            entry[field] = value
            self.holders.append(entry)
            self.fields.append(field)

    def fits(self, params: list[Tensor], by_param: Mapping[Tensor, Entry]) -> bool:
        return (
            len(params) == len(self.params)
            and all(map(is_, params, self.params))
            and ((self.signature and self.signature == Signature(params)) or list(map(_traits, params)) == self.traits)
            and not any(param.grad is not None for param in self.idle)
            and len(by_param) >= len(self.entries)
            and all(map(is_, by_param.values(), self.entries.values()))
        )


def _named(groups: Sequence[Group]) -> dict[str, Tensor]:
    return {name: p for group in groups for name, p in zip(group["param_names"], group["params"], strict=True)}


def _carried_over(new: Mapping[str, Entry], old: Mapping[str, Entry]) -> list[tuple[str, str, Tensor, Any]]:
    def moments(entry: Entry) -> list[str]:
        """Compensation comes and goes with the parameter's dtype, and a count with the state's."""
        return sorted(key for key in entry if not key.startswith((_SHARED, COMPENSATION.name)) and key[-6:] != ".count")

    shared = {key: value for entry in old.values() for key, value in entry.items() if key.startswith(_SHARED)}
    keys = {key for entry in new.values() for key in entry}
    if any(key.startswith(f"{_SHARED}format.") and key not in keys for key in shared):
        raise ValueError("the optimizer state is from a newer dmuon_fx. Upgrade the package.")
    for name, entry in old.items():
        if moments(entry) != moments(new[name]):
            raise ValueError(
                f"the state of {name!r} holds {moments(entry)}, but this chain keeps {moments(new[name])} for it. "
                "Load a state that an fx.Optimizer with the same chain and labels saved."
            )
    sources = {name: {**shared, **old.get(name, {})} for name in new}
    return [
        (name, key, new[name][key], sources[name][key]) for name in new for key in new[name] if key in sources[name]
    ]


@torch.no_grad()
def _copy(copies: Sequence[tuple[str, str, Tensor, Any]]) -> None:
    for name, key, target, source in copies:
        if not isinstance(source, Tensor) or source.shape != target.shape:
            found = tuple(source.shape) if isinstance(source, Tensor) else type(source).__name__
            raise ValueError(
                f"{key!r} in the state of {name!r} is {found}, not a tensor of shape {tuple(target.shape)}. "
                "Load a state that was saved for this model."
            )
    for _, _, target, source in copies:
        if not source.is_meta:  # laid out before the model had storage
            fill_(target, source)
