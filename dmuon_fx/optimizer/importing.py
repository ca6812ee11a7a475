"""Carries a run's state over from another optimizer or chain."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..plan.state import State
from ..plan.tree import PyTree, flatten, leaf_paths
from .adapter import Optimizer, unwrapped
from .contents import Contents, Entry, Place, copy_state, is_optional, places_in
from .groups import Group, named_params, paths_of
from .saved import Saved, match_names
from .store import Layout

_ADAM = {"exp_avg": "scale_by_adam.m", "exp_avg_sq": "scale_by_adam.v", "step": "scale_by_adam.count"}


@dataclass(frozen=True)
class ImportReport:
    """Each maps a field, such as "momentum.m", to the names of its parameters. The chain's own fields have none."""

    kept: dict[str, list[str]]
    fresh: dict[str, list[str]]
    """What no source had, and so starts afresh."""
    dropped: dict[str, list[str]]
    """What a source had and the chain has no use for."""

    def __str__(self) -> str:
        lines = []
        for title, fields in vars(self).items():
            lines.append(f"{title}:" if fields else f"{title}: nothing")
            for field, names in fields.items():
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                lines.append(f"  {field}{' of ' if names else ''}{', '.join(names[:3])}{more}")
        return "\n".join(lines)


def import_state(target: torch.optim.Optimizer | State, *sources: Any, params: PyTree = None) -> ImportReport:
    """Copy into `target` all of the `sources`' state that its chain can use, and report the rest.

    `target` is an `fx.Optimizer`, or a new `tx.init(params)`. A source is an optimizer (torch's AdamW, Muon or SGD, or
    an `fx.Optimizer`), its state dict if that has names, or a functional state. A functional target needs `params`, as
    a tree or a module. Hyperparameters are not imported. On an error nothing has changed.
    """
    target = unwrapped(target)
    if isinstance(target, Optimizer):
        named = named_params(target.param_groups)
        found = _read_all(sources, named)
        layout = Layout(target._store.tx, target.param_groups, found.entries)
        report = _import(layout.places, layout.tensors(), found)
        target._store.install(layout)
        target._store.used = True
        return report
    if not _is_functional(target) or params is None:
        raise TypeError("the target must be an fx.Optimizer, or a state from tx.init(params) with params= beside it.")
    leaves, tree = flatten(dict(params.named_parameters()) if isinstance(params, nn.Module) else params)
    named = dict(zip(leaf_paths(tree), leaves, strict=True))
    tensors, state_tree = flatten(target)
    return _import(places_in(state_tree, {path: path for path in named}), tensors, _read_all(sources, named))


def _import(places: Sequence[Place], tensors: Sequence[Tensor], found: Contents) -> ImportReport:
    """A stage keeps all of its state for a parameter or none: a first moment is no use without its second."""
    values = [found.find(place) for place in places]
    fits = [isinstance(x, Tensor) and x.shape == to.shape for x, to in zip(values, tensors, strict=True)]
    fields = {place.field for place in places}
    lacking = (place for place, fit in zip(places, fits, strict=True) if not fit and place.owner is not None)
    partial = {(place.owner, place.stage) for place in lacking if not is_optional(place.field, fields)}
    kept = {place for place, fit in zip(places, fits, strict=True) if fit and (place.owner, place.stage) not in partial}
    copy_state(each for each in zip(places, tensors, values, strict=True) if each[0] in kept)

    used = {(place.owner, place.field) for place in kept} | {(None, place.key) for place in kept}
    offered: list[tuple[str | None, str]] = [(name, key) for name, entry in found.entries.items() for key in entry]
    return ImportReport(
        kept=_by_field([(place.owner, place.field) for place in places if place in kept]),
        fresh=_by_field([(place.owner, place.field) for place in places if place not in kept]),
        dropped=_by_field([each for each in offered + [(None, key) for key in found.shared] if each not in used]),
    )


def _by_field(pairs: Sequence[tuple[str | None, str]]) -> dict[str, list[str]]:
    names: defaultdict[str, list[str]] = defaultdict(list)
    for name, field in pairs:
        if not field.startswith("format."):
            names[field] += [name] if name else []
    return dict(names)


def _read_all(sources: Sequence[Any], named: Mapping[str, Tensor]) -> Contents:
    """Under the target's names where it has the parameter, and in this package's fields."""
    if not sources:
        raise TypeError("import_state needs a source: call fx.import_state(new_optimizer, old_optimizer).")
    merged = Contents({}, {})
    for source in sources:
        found = _read_functional(source, named) if _is_functional(source) else _read_optimizer(source, named)
        if found.entries and found.entries.keys().isdisjoint(named):
            raise ValueError(
                f"the source has state for such as {min(found.entries)!r}, and the target has none of those "
                f"parameters: its names are such as {min(named)!r}. Build both on one model, or under the same names."
            )
        for name in sorted(merged.entries.keys() & found.entries.keys() & named.keys()):
            raise ValueError(f"two sources have state for {name!r}. Pass only one of them.")
        merged.entries |= found.entries
        merged.shared |= found.shared
    # torch's optimizers count for each parameter. The chain's schedules go on from the furthest.
    counts = [entry[_ADAM["step"]] for entry in merged.entries.values() if _ADAM["step"] in entry]
    if counts and "count" not in merged.shared:
        merged.shared["count"] = torch.tensor(max(map(int, counts)))
    return merged


def _is_functional(state: Any) -> bool:
    return isinstance(state, Mapping) and "format" in state


def _read_functional(state: State, named: Mapping[str, Tensor]) -> Contents:
    values, tree = flatten(state)
    name_of = {path: name for name, path in paths_of(named).items()}
    found = Contents({}, {})
    for place, value in zip(places_in(tree, name_of), values, strict=True):
        holder = found.shared if place.owner is None else found.entries.setdefault(place.owner, {})
        holder[place.field] = value
    if "format.v1" not in found.shared:
        raise ValueError("the source's state is from a newer dmuon_fx. Upgrade the package.")
    return found


def _read_optimizer(source: Any, named: Mapping[str, Tensor]) -> Contents:
    if not isinstance(source, torch.optim.Optimizer | Mapping):
        raise TypeError(f"a source is a {type(source).__name__}. Pass an optimizer, a state dict or a chain's state.")
    saved = Saved.read(source if isinstance(source, Mapping) else source.state_dict())
    name_of = {x: name for name, x in match_names(list(named), saved.names).items()} if saved.has_names else {}
    if isinstance(source, torch.optim.Optimizer):
        ours = {id(param): name for name, param in named.items()}
        params = [param for group in source.param_groups for param in group["params"]]
        name_of = {x: ours[id(p)] for x, p in zip(saved.names, params, strict=True) if id(p) in ours} or name_of
    if not (name_of or saved.has_names):
        raise ValueError(
            "the source has neither names nor the target's parameters. Build its optimizer on the same model, load "
            "the state dict into that, and pass the optimizer."
        )
    entries = {
        name_of.get(name, name): _translated(entry, group)
        for group in saved.groups
        for name in group["params"]
        if (entry := saved.contents.entries.get(name))
    }
    return Contents(entries, saved.contents.shared)


def _translated(entry: Entry, group: Group) -> Entry:
    """torch.optim's fields as this package's. Others stay as they are."""

    def wide(value: Any) -> Tensor:
        value = torch.as_tensor(value)
        return value.float() if value.dtype == torch.float16 else value

    entry = dict(entry)
    if entry.keys() >= _ADAM.keys():
        entry |= {ours: wide(entry.pop(theirs)) for theirs, ours in _ADAM.items()}
    # Ours is a sum of gradients. Muon's is their average, and SGD's a sum of a share of each.
    lost = group.get("momentum" if "ns_steps" in group else "dampening")
    if entry.get("momentum_buffer") is not None and lost is not None:
        buffer = entry.pop("momentum_buffer")
        entry["momentum.m"] = buffer.to(torch.promote_types(buffer.dtype, torch.float32)) / (1 - lost)
    return entry
