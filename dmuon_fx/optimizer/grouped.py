"""How the groups' entries reach the chain's stages on each step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..plan.hyper import ByStage, Hyper, Scalar, check_hyper, resolve
from ..plan.stages import Node, Partition, Stage, map_stages
from ..runtime.transform import Transform
from .groups import (
    Group,
    chain_options,
    check_changes_nothing,
    check_scheduled_lr,
    is_same,
    named_params,
    paths_of,
    readers_on,
    routes_of,
    settable,
)

_UPPER_BOUNDS = dict.fromkeys(["lr", "lr_factor", "weight_decay", "eps"], math.inf)
_UPPER_BOUNDS |= dict.fromkeys(["momentum", "beta1", "beta2"], 1)


@dataclass(slots=True)
class _Keyword:
    """One keyword of one stage, which a group's entry sets."""

    name: str
    hyper: dict[str, Hyper]
    """The stage's present values."""
    own: Hyper
    """The chain's value, which holds while the group has no entry."""
    seen: Any = None

    def read(self, index: int, group: Group) -> None:
        if self.name == "lr" and callable(self.own):
            check_scheduled_lr(f"param group {index}", group)
            factors = [_checked(index, name, group.get(name, 1.0)) for name in ("lr", "lr_factor")]
            self.hyper["lr"] = _times(self.own, factors)
        elif (value := group.get(self.name, self.own)) is not self.seen or value is None:
            self.hyper[self.name] = _checked(index, self.name, value)
            self.seen = value


class GroupedChain:
    """A chain in which each group has its own copy of the stages that read it. State keys are as in the original."""

    def __init__(self, tx: Transform, groups: Sequence[Group]) -> None:
        route_of = routes_of(tx, named_params(groups))
        paths = paths_of(route_of)
        label_of = {paths[name]: str(i) for i, group in enumerate(groups) for name in group["param_names"]}
        routes = [{route_of[name] for name in group["param_names"]} for group in groups]
        reads = [{pair for route in own for pair in readers_on(tx, route).items()} for own in routes]
        self._keywords: list[list[_Keyword]] = [[] for _ in groups]
        self._must_agree: list[tuple[str, str, list[int]]] = []
        values: dict[int, dict[str, Hyper]] = {}

        def copy_for(indices: list[int], position: int, stage: Stage) -> Stage:
            stage = replace(stage)
            hyper = values[id(stage)] = dict(stage.hyper)
            for name in stage.hyper_names:
                if readers := [i for i in indices if (name, position) in reads[i]]:
                    self._keywords[readers[0]].append(_Keyword(name, hyper, stage.hyper[name]))
                if len(readers) > 1:
                    self._must_agree.append((stage.name, name, readers))
            return stage

        def split(position: int, stage: Stage) -> Node:
            passing = [i for i, own in enumerate(routes) if any(position in route.positions for route in own)]
            if not any((name, position) in reads[i] for i in passing for name in stage.hyper_names):
                return stage
            if len(passing) == 1 or stage.couples_leaves:
                return copy_for(passing, position, stage)
            copies = tuple((str(i), (copy_for([i], position, stage),)) for i in passing)
            return Partition(copies, lambda path, leaf: label_of[path])

        self.tx = Transform(map_stages(tx.nodes, split))
        self._hyper = [values.get(id(stage), stage.hyper) for stage in self.tx.stages]
        # Schedulers write one key, such as momentum, to all groups alike, so it passes if any group reads it.
        read = {key for own in routes for route in own for key in settable(tx, route)}
        self._unread = {key: own for key, own in chain_options(tx).items() if key not in read}

    def hyper(self, groups: Sequence[Group]) -> ByStage:
        """Each stage's hyperparameters, with the groups' present values."""
        for index, (group, keywords) in enumerate(zip(groups, self._keywords, strict=True)):
            for key in self._unread.keys() & group.keys():
                if not (key in ("momentum", "betas") and "max_momentum" in group):
                    check_changes_nothing(f"param group {index}", key, group[key], self._unread)
            if "betas" in group:
                if "max_momentum" in group and "momentum" in group:  # OneCycleLR and CyclicLR cycle only one key
                    group["betas"] = (group["momentum"], group["betas"][1])
                beta1, beta2 = group["betas"]
                group = {**group, "beta1": beta1, "beta2": beta2}
            for keyword in keywords:
                keyword.read(index, group)
        for stage, name, (first, *others) in self._must_agree:
            for other in others:
                if not all(is_same(groups[first].get(key), groups[other].get(key)) for key in (name, "lr_factor")):
                    raise ValueError(
                        f"param groups {first} and {other} differ in {name}, but stage {stage!r} works on their "
                        "parameters together. Give both one number, or each a stage of its own with fx.partition()."
                    )
        return self._hyper


def _checked(group: int, name: str, value: Any) -> Hyper:
    if name == "lr" and isinstance(value, float) and -1e-12 < value < 0:
        return 0.0  # torch's recursive schedulers can overshoot zero by a rounding error
    bounds = (0, _UPPER_BOUNDS[name]) if name in _UPPER_BOUNDS else ()
    return check_hyper(f"{name} of param group {group}", value, *bounds)


def _times(schedule: Hyper, factors: Sequence[Hyper]) -> Hyper:
    factors = [factor for factor in factors if not is_same(factor, 1.0)]

    def product(step: Tensor) -> Scalar:
        return math.prod(resolve("lr", each, step) for each in (schedule, *factors))  # type: ignore[misc, return-value]

    return product if factors else schedule
