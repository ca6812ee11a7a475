"""A state's tensors by parameter and field: the form that functional, saved and live states have in common."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from ..plan.compensation import COMPENSATION
from ..runtime.transform import Transform
from ..sharding.fill import fill_

type Entry = dict[str, Any]

SHARED = "chain."
"""Starts an entry's keys for state that belongs to no parameter. In format 1, all such state was saved this way."""

_MONITORED = {"grad_rms", "update_rms", "param_rms"}
_IMPORT = "To go on with another chain or routing, call fx.import_state()."


class Place(NamedTuple):
    """Where one tensor of a chain's state belongs."""

    key: str
    """Its dotted path in a functional state."""
    owner: str | None
    """Its parameter's name, or None if it belongs to the chain."""
    field: str
    """`key` without the parameter's path, as in "momentum.m"."""
    stage: str

    def __str__(self) -> str:
        return f"{self.field!r} in the state of {'the chain' if self.owner is None else repr(self.owner)}"


@dataclass
class Contents:
    entries: dict[str, Entry]
    """By parameter name, then by field."""
    shared: Entry
    """By key."""

    @classmethod
    def of(cls, entries: Mapping[str, Entry], shared: Entry) -> "Contents":
        """Moves the chain's own state out of the entries."""
        items = [(key, value) for entry in entries.values() for key, value in entry.items()]
        lent = {key.removeprefix(SHARED): value for key, value in items if key.startswith(SHARED)}
        own = {name: {k: v for k, v in entry.items() if not k.startswith(SHARED)} for name, entry in entries.items()}
        return cls(own, shared | lent)

    def find(self, place: Place) -> Any:
        return self.entries.get(place.owner or "", {}).get(place.field, self.shared.get(place.key))


def places_in(state: optree.PyTreeSpec, name_of: Mapping[str, str]) -> list[Place]:
    """A place for each tensor of a functional state. `name_of` maps the leaves' paths to their owners' names."""
    places = []
    for parts in state.paths():
        key, last = ".".join(parts), parts[2] if len(parts) == 3 else ""
        # `from_functions` nests its state as it likes, so a leaf's path can be any part of the key.
        path = path_within(last, name_of) if parts[1:2] == ("state",) else last
        if path in name_of:
            rest = f".{last}.".replace(f".{path}.", ".", 1).rstrip(".")
            places.append(Place(key, name_of[path], ".".join(parts[:2]) + rest, parts[0]))
        else:
            places.append(Place(key, None, key, parts[0]))
    return places


def path_within(key: str, paths: Container[str]) -> str:
    """The longest of `paths` that is a run of the dotted key's parts, or "" if none is."""
    parts = key.split(".")
    runs = (".".join(parts[start:stop]) for start in range(len(parts)) for stop in range(start + 1, len(parts) + 1))
    return max((run for run in runs if run in paths), key=len, default="")


def is_optional(field: str, fields: Container[str]) -> bool:
    """Compensation comes and goes with the parameter's dtype, and a count with the state's, unless it is Adam's.

    A monitor steers nothing, so a resumed run may add or drop one.
    """
    stage, _, last = field.rpartition(".")
    return stage == COMPENSATION.name or last in _MONITORED or (last == "count" and f"{stage}.v" not in fields)


def check_belongs(tx: Transform, places: Sequence[Place], saved: Contents) -> None:
    """Refuses contents that the chain would take only in part."""
    keys = {place.key for place in places}
    stages = ("format.", *(f"{stage.name}." for stage in tx.stages))
    for key in sorted(saved.shared.keys() - keys):
        if re.fullmatch(r"format\.v\d+", key):
            raise ValueError("the optimizer state is from a newer dmuon_fx. Upgrade the package.")
        # Other pipeline stages have other labels, and records of the last step steer nothing.
        if not key.startswith(stages) and {"norm", "coefficient", *_MONITORED}.isdisjoint(key.split(".")[1:2]):
            raise ValueError(f"the state holds {key!r}, which belongs to no stage of this chain. {_IMPORT}")
    wanted: defaultdict[str | None, dict[str, Place]] = defaultdict(dict)
    for place in places:
        wanted[place.owner][place.field] = place
    for name, entry in saved.entries.items():
        held = {*entry, *(field for field, place in wanted[name].items() if place.key in saved.shared)}
        either = held | wanted[name].keys()
        if not all(is_optional(field, either) for field in held ^ wanted[name].keys()):
            raise ValueError(
                f"the state of {name!r} holds {sorted(held)}, but this chain keeps {sorted(wanted[name])} for it. "
                f"Pass opt.load_state_dict() a state that was saved with the same chain and labels. {_IMPORT}"
            )


@torch.no_grad()
def copy_state(copies: Iterable[tuple[Place, Tensor, Any]]) -> None:
    """Copies each source that is not None into its target, or raises and copies none."""
    copies = [(place, target, source) for place, target, source in copies if source is not None]
    for place, target, source in copies:
        _check_source(place, target, source)
    # dcp.load fills the optimizer's own tensors by position, so their names may then call for a permutation.
    targets = {id(target) for _, target, _ in copies}
    moves = [(to, x.clone() if id(x) in targets else x) for _, to, x in copies if x is not to and not to.is_meta]
    for target, source in moves:
        fill_(target, source)


def _check_source(place: Place, target: Tensor, source: Any) -> None:
    if not isinstance(source, Tensor):  # torch's helpers give a dict for a field that they did not find
        raise ValueError(
            f"{place} is a {type(source).__name__}, not a tensor. If it was saved with another routing, pass the "
            f"state dict straight to opt.load_state_dict(). {_IMPORT}"
        )
    if source.shape != target.shape:
        raise ValueError(
            f"{place} is {tuple(source.shape)}, not a tensor of shape {tuple(target.shape)}. Load a state that was "
            "saved for this model. To restart a parameter that was resized, delete its entry in opt.state."
        )
    if source.is_meta and not target.is_meta:
        raise ValueError(f"{place} has no values. Read or save it with the parameters that this optimizer trains.")
    # In float16 a second moment underflows to zero, and in either 16-bit type a count is rounded.
    narrow = (torch.float16,) if target.is_floating_point() else (torch.float16, torch.bfloat16)
    if source.dtype in narrow and source.dtype != target.dtype:
        raise ValueError(
            f"{place} was cast to {source.dtype}, which cannot hold its values: the next step could be thousands of "
            f"times too large. Keep it in {target.dtype}, or go on from the weights alone."
        )
