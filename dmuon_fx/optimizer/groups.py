"""Param groups: which leaves share one, what it holds, and how its values reach the chain's stages."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from operator import is_
from typing import Any, TypeAlias

from torch import Tensor

from ..plan.hyper import ByStage, Hyper, Scalar, check_hyper, resolve
from ..plan.labels import label_leaves
from ..plan.stages import Elementwise, Freeze, Node, Partition, Stage
from ..plan.tree import Leaf
from ..runtime.transform import Transform

Group: TypeAlias = dict[str, Any]

_UPPER_BOUNDS = {"lr": math.inf, "weight_decay": math.inf, "eps": math.inf, "momentum": 1, "beta1": 1, "beta2": 1}


@dataclass(frozen=True, order=True)
class Branch:
    """One way through a chain."""

    positions: tuple[int, ...] = ()
    labels: tuple[str, ...] = ()
    frozen: bool = False


def branches_of(nodes: tuple[Node, ...], leaves: Sequence[Leaf]) -> list[Branch]:
    """Each leaf's branch. Unlike a plan, this asks nothing of a leaf but its labels, so frozen ones can be anything."""
    found = {leaf.index: Branch() for leaf in leaves}

    def walk(nodes: tuple[Node, ...], leaves: Sequence[Leaf], positions: Iterator[int]) -> None:
        for node in nodes:
            leaves = [leaf for leaf in leaves if not found[leaf.index].frozen]
            if isinstance(node, Partition):
                labels = label_leaves(node.labels, leaves)
                for leaf, label in zip(leaves, labels, strict=True):
                    found[leaf.index] = replace(found[leaf.index], labels=(*found[leaf.index].labels, label))
                for label, inner in node.branches:
                    walk(inner, [leaf for leaf, own in zip(leaves, labels, strict=True) if own == label], positions)
                continue
            position = next(positions)
            for leaf in leaves:
                so_far = found[leaf.index]
                found[leaf.index] = Branch((*so_far.positions, position), so_far.labels, isinstance(node, Freeze))

    walk(nodes, leaves, count())
    return list(found.values())


def first_values(tx: Transform, branch: Branch) -> Group:
    """A new group's entries, spelled as in torch.optim."""
    values: Group = {"lr": 0.0} if branch.frozen else {}  # schedulers want one in every group
    for name, position in _owners(tx, branch).items():
        value = tx.stages[position].hyper[name]
        values[name] = 1.0 if callable(value) else value
    if "beta1" in values and "beta2" in values:
        values["betas"] = (values.pop("beta1"), values.pop("beta2"))
    return {"name": "/".join(branch.labels), **values}


def _owners(tx: Transform, branch: Branch) -> dict[str, int]:
    """For each of a group's hyperparameters, the stage that reads it: the last one that has that name."""
    return {
        name: position
        for position in branch.positions
        if isinstance(tx.stages[position], Elementwise)
        for name, value in tx.stages[position].hyper.items()
        if name == "lr" or not callable(value)
    }


@dataclass
class _Reader:
    """A stage that takes hyperparameters from a group."""

    stage: Stage
    group: int
    names: list[str]
    hyper: dict[str, Hyper]
    """The present values."""
    seen: list[Any] = field(default_factory=list)

    def read(self, group: Group) -> list[Any]:
        if "betas" in group:
            beta1, beta2 = group["betas"]
            if "max_momentum" in group:  # OneCycleLR and CyclicLR write to one key in all groups alike
                beta1 = group.get("momentum", beta1)
            group = {**group, "beta1": beta1, "beta2": beta2}
        return [group[name] for name in self.names]

    def refresh(self, group: Group) -> None:
        values = self.read(group)
        if self.seen and all(map(is_, values, self.seen)):  # == on a tensor would wait for its device
            return
        for name, value in zip(self.names, values, strict=True):
            value, own = _checked(self.group, name, value), self.stage.hyper[name]
            self.hyper[name] = _times(own, value) if callable(own) else value
        self.seen = values


class GroupedChain:
    """A chain in which each group has its own copy of the stages that read it. State keys are as in the original."""

    def __init__(self, tx: Transform, branches: Sequence[Branch], group_of: Mapping[str, int]) -> None:
        owners = [_owners(tx, branch) for branch in branches]
        readers: dict[int, _Reader] = {}

        def label(path: str, leaf: Tensor) -> str:
            return str(group_of[path])

        def copy_for(group: int, position: int, stage: Stage) -> Stage:
            stage = replace(stage)
            if names := [name for name, owner in owners[group].items() if owner == position]:
                readers[id(stage)] = _Reader(stage, group, names, dict(stage.hyper))
            return stage

        def split(node: Node, positions: Iterator[int]) -> Node:
            if isinstance(node, Partition):
                inner = [(name, tuple(split(each, positions) for each in nodes)) for name, nodes in node.branches]
                return replace(node, branches=tuple(inner))
            position = next(positions)
            groups = [i for i, branch in enumerate(branches) if position in branch.positions]
            if not any(position in owners[i].values() for i in groups):
                return node
            copies = tuple((str(i), (copy_for(i, position, node),)) for i in groups)
            return Partition(copies, label) if len(copies) > 1 else copies[0][1][0]

        positions = count()
        self.tx = Transform(tuple(split(node, positions) for node in tx.nodes))
        self._hyper = [readers.get(id(stage), stage).hyper for stage in self.tx.stages]
        self._readers = list(readers.values())

    def hyper(self, groups: Sequence[Group]) -> ByStage:
        """Each stage's hyperparameters, with the groups' present values."""
        for reader in self._readers:
            reader.refresh(groups[reader.group])
        return self._hyper


def _checked(group: int, name: str, value: Any) -> Hyper:
    if name == "lr" and isinstance(value, float) and -1e-12 < value < 0:
        return 0.0  # torch's recursive schedulers can overshoot zero by a rounding error
    bounds = (0, _UPPER_BOUNDS[name]) if name in _UPPER_BOUNDS else ()
    return check_hyper(f"{name} of param group {group}", value, *bounds)


def _times(schedule: Hyper, factor: Hyper) -> Hyper:
    def product(step: Tensor) -> Scalar:
        return resolve("lr", schedule, step) * resolve("lr", factor, step)

    return schedule if isinstance(factor, float) and factor == 1 else product
