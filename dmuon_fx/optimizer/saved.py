"""The Optimizer's state dict, format 2, and reading it back from any form that torch's helpers give it.

It is torch.optim's, but each group's "chain" entry is a JSON record: the format, the routing, the group's branch and
scheduled keywords, and the chain's own state. A distributed checkpoint stores text as one item whatever it says, so its
keys depend on neither the pipeline split nor the labels. Format 1 had no record; one entry held the chain's state.
"""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from ..plan.labels import Route
from ..runtime.transform import Transform
from .contents import SHARED, Contents, Entry
from .groups import CHAIN, Group, chain_options, chain_values, paths_of, scheduled_on, settable

FORMAT = 2
FORMER_ROUTING = "0.3"

_NOT_VALUES = ("params", "param_names", "name", "capturable", CHAIN)


def write_record(routing: str, tx: Transform, route: Route, shared: Mapping[str, Any]) -> str:
    own = {"branch": "/".join(route.labels), "scheduled": scheduled_on(tx, route)}
    return json.dumps({"format": FORMAT, "routing": routing, **own, "state": shared})


@dataclass
class Saved:
    """A state dict of any optimizer. A group's "params" are names, or where it has none, numbers as text."""

    groups: list[Group]
    contents: Contents
    routing: str
    by_name: bool
    """It is keyed by name, as a distributed checkpoint is, and so may cover other pipeline stages too."""
    has_names: bool
    is_ordered: bool
    """Its groups and parameters are in the order of the optimizer that saved it."""

    @classmethod
    def read(cls, state_dict: Mapping[str, Any]) -> "Saved":
        if not (is_ordered := "param_groups" in state_dict):
            state_dict = _unflatten(state_dict)
        state, groups = state_dict.get("state", {}), [dict(group) for group in state_dict["param_groups"]]
        state = {str(key): entry for key, entry in state.items()}  # dcp makes text of the numbers
        by_name = all(isinstance(key, str) for group in groups for key in group["params"])
        has_names = by_name or all(len(group.get("param_names", ())) == len(group["params"]) for group in groups)
        entries: dict[str, Entry] = {}
        for group in groups:
            keys = list(map(str, group["params"]))
            group["params"] = list(group["param_names"]) if has_names and not by_name else keys
            # An empty entry restarts its parameter, unless torch's helpers made it because they found no fields.
            found = [(name, state[key]) for name, key in zip(group["params"], keys, strict=True) if key in state]
            entries |= {name: entry for name, entry in found if entry or by_name}
        is_format_1 = any(f"{SHARED}format.v1" in entry for entry in entries.values())
        for group in groups:
            group[CHAIN] = json.loads(group[CHAIN]) if CHAIN in group and not is_format_1 else None
        records = [group[CHAIN] for group in groups if group[CHAIN]]
        if any(record["format"] > FORMAT for record in records):
            raise ValueError("the optimizer state is from a newer dmuon_fx. Upgrade the package.")
        records.sort(key=lambda record: record["state"].get("count", 0))  # of pipeline stages, the furthest counts
        shared = {key: torch.from_numpy(np.array(x)) for record in records for key, x in record["state"].items()}
        routing = records[0]["routing"] if records else FORMER_ROUTING
        return cls(groups, Contents.of(entries, shared), routing, by_name, has_names, is_ordered)

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group["params"]]

    def stages(self) -> dict[str, set[str]]:
        """By name, the stages that keep state for a parameter or, if it has none yet, for the others in its group."""
        found: dict[str, set[str]] = {}
        for group in self.groups:
            entries = [self.contents.entries.get(name, {}) for name in group["params"]]
            own = [{field.partition(".")[0] for field in entry} for entry in entries]
            by_entries = {"scale_by_adam"} if "betas" in group else {"momentum"} & group.keys()
            fallback = next(filter(None, own), by_entries)
            found |= {name: stages or fallback for name, stages in zip(group["params"], own, strict=True)}
        return found

    def branches(self) -> dict[str, str | None]:
        """By name, a parameter's labels. Format 1 has them as the group's name, unless a user gave it another."""

        def branch(group: Group) -> str | None:
            if group[CHAIN]:
                return str(group[CHAIN]["branch"])
            return group["name"] if group.get("name") in ("", "muon", "adamw") else None

        return {name: branch(group) for group in self.groups for name in group["params"]}

    def match(self, groups: Sequence[Group]) -> dict[str, str]:
        """The saved name of each of these groups' parameters. Renamed ones go by position, as in torch.optim."""
        names = [name for group in groups for name in group["param_names"]]
        found = match_names(names, self.names) if self.has_names else {}
        if len(found) == len(names) and (self.by_name or len(names) == len(self.names)):
            return found
        sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, self.groups))
        by_position = dict(zip(names, self.names, strict=False))
        if sizes == saved_sizes and found.items() <= by_position.items() and self.is_ordered:
            return by_position
        strays = [name for name in names if name not in found] or sorted(set(self.names) - set(found.values()))
        raise ValueError(
            f"the state dict has param groups of {saved_sizes} parameters and this optimizer of {sizes}, and "
            f"{strays[0]!r} is not in both. Load what an fx.Optimizer of this model saved, or call fx.import_state()."
        )

    def values_for(self, groups: Sequence[Group], saved_name: Mapping[str, str]) -> list[Group]:
        """For each of these groups, the saved group that its parameters were in."""
        group_of = {name: group for group in self.groups for name in group["params"]}
        found = []
        for group in groups:
            first, *others = {id(x): x for x in (group_of[saved_name[name]] for name in group["param_names"])}.values()
            differ = any(_comparable(other) != _comparable(first) for other in others)
            # set_optimizer_state_dict leaves a group without entries if a saved one spans it and another.
            is_blank = "name" not in first and not _values(first)
            if differ or is_blank or (len(groups) != len(self.groups) and not self.by_name):
                raise ValueError(
                    f"the parameters of param group {group.get('name')!r} were saved in other groups. Build the "
                    "optimizer with the same groups and pass the state dict straight to opt.load_state_dict(), or "
                    "call fx.import_state()."
                )
            found.append(first)
        return found


def match_names(names: Sequence[str], saved: Sequence[str]) -> dict[str, str]:
    """Each name's counterpart in `saved`: by bare name, or failing that, without the prefix that each side shares."""
    ours, theirs = paths_of(names), paths_of(saved)
    if not set(ours.values()) <= set(theirs.values()):
        stripped = [_without_common_prefix(paths) for paths in (ours, theirs)]
        if set(stripped[0].values()) == set(stripped[1].values()):
            ours, theirs = stripped
    by_path = {path: name for name, path in theirs.items()}
    return {name: by_path[path] for name, path in ours.items() if path in by_path}


def _without_common_prefix(paths: Mapping[str, str]) -> dict[str, str]:
    columns = zip(*(path.split(".")[:-1] for path in paths.values()), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    return {name: path.split(".", shared)[-1] for name, path in paths.items()}


def entries_to_load(tx: Transform, route: Route, group: Group, saved: Group) -> Group:
    """The saved group's entries, as they must read under this chain to mean what they meant."""
    values, scheduled = _values(saved), set(scheduled_on(tx, route))
    if saved[CHAIN] is None:
        values = _from_format_1(tx, route, group, values)
    elif ("lr" in scheduled) != ("lr" in saved[CHAIN]["scheduled"]):
        raise _other_kind_of_lr(group, "was", "lr" in scheduled)
    # A number that the saved chain had is not meant to override a schedule that has taken its place.
    newly = scheduled - {"lr", *(saved[CHAIN]["scheduled"] if saved[CHAIN] else ())}
    newly |= {"betas"} if newly & {"beta1", "beta2"} else set()
    return {key: value for key, value in values.items() if key not in newly}


def _from_format_1(tx: Transform, route: Route, group: Group, values: Group) -> Group:
    """There, `lr` multiplied a schedule, and only its size tells whether it did. Unread options were ignored."""
    ignored = chain_options(tx).keys() - settable(tx, route) - ({"momentum"} if "max_momentum" in values else set())
    values = {key: value for key, value in values.items() if key not in ignored}
    own = chain_values(tx, route).get("lr")
    if own is None:
        return values
    start = float(values["initial_lr" if "initial_lr" in values else "lr"])
    if not callable(own):
        rate = max(float(own), float(group["initial_lr" if "initial_lr" in group else "lr"]))
        if start == 1 != rate or start > 100 * rate > 0:
            raise _other_kind_of_lr(group, "seems to have been", False, f" If it was not, set its lr to {start} first.")
    elif "initial_lr" not in values and start >= 0.1 * float(group.get("lr_factor", 1.0)):
        values |= {"lr": 1.0, "lr_factor": values["lr"]}
    elif start != 1:
        hint = "" if "initial_lr" in values else f" If it was not, set its lr_factor to {start} first."
        raise _other_kind_of_lr(group, "seems to have been", True, hint)
    return values


def _other_kind_of_lr(group: Group, was: str, is_scheduled: bool, hint: str = "") -> ValueError:
    then, now = ("a number", "a schedule") if is_scheduled else ("a schedule", "a number")
    return ValueError(
        f"the lr of param group {group.get('name')!r} {was} {then} in the saved chain, and is {now} in this one, so "
        f"the saved entry would be misread. Use the same kind of lr, or keep the moments with fx.import_state().{hint}"
    )


@torch.no_grad()
def write_entries(group: Group, entries: Group) -> None:
    for key, value in entries.items():
        if isinstance(group.get(key), Tensor):
            group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))  # a graph or its owner may hold it
        else:
            group[key] = copy.deepcopy(value)


def _values(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _NOT_VALUES}


def _comparable(group: Group) -> Group:
    return optree.tree_map(lambda x: x.tolist() if isinstance(x, Tensor) else x, _values(group))  # type: ignore


def _unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """From what `flatten_optimizer_state_dict=True` gives. Each parameter becomes a group."""
    groups: dict[str, Group] = {}
    for key in (key for key in flat if str(key).startswith("param_groups.")):
        name, _, entry = key.removeprefix("param_groups.").rpartition(".")
        groups.setdefault(name, {"params": [name]})[entry] = flat[key]
    if not groups:
        raise ValueError("the state dict has no param groups. Pass what an optimizer's state_dict() returned.")
    state: dict[str, Entry] = {}
    for key in (key for key in flat if key.startswith("state.")):
        name = rest = key.removeprefix("state.")
        while name and name not in groups:
            name = name.rpartition(".")[0]
        state.setdefault(name, {})[rest[len(name) + 1 :]] = flat[key]
    return {"state": state, "param_groups": list(groups.values())}
