"""Param groups: how a user's group is split by route, and which entries each part holds."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..plan.hyper import Hyper
from ..plan.labels import Route, route_leaves
from ..plan.stages import Elementwise, Freeze, Matrixwise
from ..plan.tree import Leaf, flatten, leaf_paths
from ..runtime.transform import Transform
from ..transforms.muon import muon

type Group = dict[str, Any]

CHAIN = "chain"
"""A group's branch of the chain. A state dict keeps the chain's own state under this key."""

# Options of torch's and other authors' optimizers, with the value at which each changes nothing.
_FOREIGN: dict[str, Any] = {"amsgrad": False, "maximize": False, "dampening": 0, "decoupled_weight_decay": True}
_FOREIGN |= dict.fromkeys(["adjust_lr_fn", "ns_coefficients", "ns_steps", "use_muon"])


def named_params(groups: Sequence[Group]) -> dict[str, Tensor]:
    for i, group in enumerate(groups):
        if len(group.get("param_names", ())) != len(group["params"]):
            raise ValueError(
                f"param group {i} does not have a name in 'param_names' for each of its 'params'. "
                "Change both lists together, or call add_param_group()."
            )
    return {name: p for group in groups for name, p in zip(group["param_names"], group["params"], strict=True)}


def paths_of(names: Iterable[str]) -> dict[str, str]:
    """Each name without the prefixes that wrappers such as DDP and torch.compile add."""
    tree = flatten(dict.fromkeys(names))[1]
    return dict(zip(tree.entries(), leaf_paths(tree), strict=True))


def routes_of(tx: Transform, named: Mapping[str, Tensor]) -> dict[str, Route]:
    """Unlike a plan, this asks nothing of a parameter but its labels, so frozen ones can be anything."""
    paths = paths_of(named)
    leaves = [Leaf(i, paths[name], p.shape, p.dtype, p.device) for i, (name, p) in enumerate(named.items())]
    return dict(zip(named, route_leaves(tx.nodes, leaves)[0], strict=True))


def readers_on(tx: Transform, route: Route) -> dict[str, int]:
    """For each keyword that a group can set, the position of the last stage on the route that has it."""
    return {
        name: position
        for position in route.positions
        for name in tx.stages[position].hyper_names
        if name == "lr" or isinstance(tx.stages[position], Elementwise | Matrixwise)
    }


def chain_values(tx: Transform, route: Route) -> dict[str, Hyper]:
    return {name: tx.stages[position].hyper[name] for name, position in readers_on(tx, route).items()}


def scheduled_on(tx: Transform, route: Route) -> list[str]:
    return [name for name, value in chain_values(tx, route).items() if callable(value)]


def default_entries(tx: Transform, route: Route) -> Group:
    """A new group's entries, spelled as in torch.optim."""
    values = chain_values(tx, route)
    entries: Group = {name: value for name, value in values.items() if not callable(value)}
    if callable(values.get("lr")):
        entries |= {"lr": 1.0, "lr_factor": 1.0}
    if "beta1" in entries and "beta2" in entries:
        entries["betas"] = (entries.pop("beta1"), entries.pop("beta2"))
    is_frozen = any(isinstance(tx.stages[position], Freeze) for position in route.positions)
    return {"lr": 0.0, **entries} if is_frozen else entries  # schedulers want one in every group


def settable(tx: Transform, route: Route) -> set[str]:
    """The entries that the stages on a route read."""
    names = {*default_entries(tx, route), *scheduled_on(tx, route)}
    return names | {"betas"} if {"beta1", "beta2"} <= names else names


def chain_options(tx: Transform) -> dict[str, list[Any]]:
    """Every key that reads as an option of the optimizer, with the values that the chain has for it.

    Other keys belong to schedulers and trainers.
    """
    options: dict[str, list[Any]] = {key: [] for key in (*inspect.signature(muon).parameters, "lr_factor")}
    for position, stage in enumerate(tx.stages):
        own = {**stage.hyper, **getattr(stage, "options", {}), **default_entries(tx, Route((position,)))}
        for key, value in own.items():
            options.setdefault(key, []).append(value)
    return {key: [value] for key, value in _FOREIGN.items()} | options


def check_changes_nothing(where: str, key: str, value: Any, options: Mapping[str, list[Any]]) -> None:
    """For an entry that no stage reads."""
    if not any(is_same(value, own) for own in options[key]):
        raise ValueError(
            f"{where} sets {key!r} to {value!r}, but none of the stages that its parameters pass takes that from a "
            "group. Remove it. Set it in the chain, with fx.partition() if it differs among parameters."
        )


def check_scheduled_lr(where: str, group: Group) -> None:
    """Under a schedule, `lr` is 1. A scheduler that starts from there scales the schedule; a rate would be misread."""
    if not (is_same(group["lr"], 1.0) or is_same(group["lr"], 0.0) or is_same(group.get("initial_lr"), 1.0)):
        raise ValueError(
            f"{where} sets lr to {group['lr']}, but the chain's lr is a schedule. Set the group's 'lr_factor' to "
            "multiply the schedule, or give the chain a number."
        )


def is_same(a: Any, b: Any) -> bool:
    """Equality that never waits for a device."""
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(is_same, a, b))
    return a is b or (not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b))


@dataclass
class _Source:
    """A tensor that several groups were given."""

    tensor: Tensor
    seen: Tensor
    copies: list[tuple[Tensor, float]] = field(default_factory=list)
    """Each with its ratio to the tensor."""


class SharedTensors:
    """Gives each group its own copy of a shared tensor, since a scheduler changes every group's in place.

    A write to the tensor itself still reaches them all.
    """

    def __init__(self) -> None:
        self._sources: list[_Source] = []

    def copy_of(self, tensor: Tensor, ratio: float) -> Tensor:
        source = next((source for source in self._sources if source.tensor is tensor), None)
        if source is None:
            self._sources.append(source := _Source(tensor, tensor.detach().clone()))
        source.copies.append((tensor.detach() * ratio, ratio))
        return source.copies[-1][0]

    def separate(self, groups: Sequence[Group]) -> None:
        held = [(group, key, x) for group in groups for key, x in group.items() if isinstance(x, Tensor)]
        uses = Counter([id(x) for *_, x in held] + [id(source.tensor) for source in self._sources])
        for group, key, tensor in held:
            if uses[id(tensor)] > 1 and tensor.numel() == 1 and tensor.is_floating_point():
                group[key] = self.copy_of(tensor, 1.0)

    def follow(self) -> None:
        """By value and on the device, so that it never waits and a CUDA graph can hold it."""
        for source in self._sources:
            value = source.tensor.detach()
            changed = value != source.seen
            for copy, ratio in source.copies:
                torch.where(changed, value if ratio == 1 else value * ratio, copy, out=copy)
            source.seen.copy_(value)

    def write_back(self) -> None:
        """After a load: the tensor's owner may go on from the value in it."""
        for source in self._sources:
            source.seen.copy_(next((copy for copy, ratio in source.copies if ratio == 1), source.seen))
            source.tensor.detach().copy_(source.seen)


def split_group(
    tx: Transform, given: Group, named: Mapping[str, Tensor], taken: Iterable[str], tensors: SharedTensors
) -> list[Group]:
    """A group for each route of the parameters in `given["param_names"]`, under names that are not `taken`."""
    route_of, options = routes_of(tx, named), chain_options(tx)
    routes = sorted({route_of[name] for name in given["param_names"]})
    if not routes:
        return []
    where = f"the param group of {given['param_names'][0]!r}"
    reads = {route: settable(tx, route) for route in routes}
    read = set().union(*reads.values())
    for key in sorted((given.keys() & options.keys()) - read):
        check_changes_nothing(where, key, given[key], options)
    groups, taken = [], set(taken)
    for route in routes:
        names = [name for name in given["param_names"] if route_of[name] == route]
        entries = {key: value for key, value in given.items() if key in reads[route] or key not in options}
        if "lr" in entries and "lr" in scheduled_on(tx, route):
            check_scheduled_lr(where, {"lr": entries["lr"]})
        elif "lr" in entries:
            ratio = _lr_ratio(where, tx, route, routes)
            entries |= {key: _times(entries[key], ratio, tensors) for key in ("lr", "initial_lr") if key in entries}
        branch = "/".join(route.labels)
        parts = [given.get("name"), branch if len(routes) > 1 or "name" not in given else None]
        taken.add(name := _unused("/".join(str(part) for part in parts if part), taken))
        members = {"params": [named[name] for name in names], "param_names": names}
        groups.append({**default_entries(tx, route), **entries, **members, "name": name, CHAIN: branch})
    return groups


def _lr_ratio(where: str, tx: Transform, route: Route, routes: Sequence[Route]) -> float:
    """A given lr is that of the group's first part. The others keep the ratio that they have to it in the chain."""
    own, rates = chain_values(tx, route).get("lr"), (chain_values(tx, each).get("lr") for each in routes)
    first = next((rate for rate in rates if rate is not None), None)
    if own is None or is_same(own, first):
        return 1.0
    if callable(first) or callable(own) or not first:
        raise ValueError(
            f"{where} sets one lr for branches whose rates in the chain have no fixed ratio. "
            "Pass each branch's parameters as a group of their own."
        )
    return float(own) / float(first)


def _times(value: Any, ratio: float, tensors: SharedTensors) -> Any:
    if ratio == 1:
        return value
    if callable(value):
        raise ValueError("a group's lr is a schedule, and its branches have different rates. Pass a group for each.")
    return tensors.copy_of(value, ratio) if isinstance(value, Tensor) else value * ratio


def _unused(name: str, taken: set[str]) -> str:
    """Lightning's LearningRateMonitor refuses groups of one name."""
    numbered = (f"{name or 'group'}-{number}" for number in count(2))
    return next(each for each in numbered if each not in taken) if name in taken else name
