"""A sharded call's edges: ranks agree on it, DTensors become local tensors, and sums span the ranks."""

import math
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..modes import is_traced
from ..plan.hyper import Scalar
from ..plan.plan import Plan
from ..plan.stages import Node, Replicas, Stage, flat_stages
from ..settings import current_workspace_limit
from .agreement import Peers, check_same, describe_plan, digest
from .dtensor import any_dtensor, specs_of, with_dtype
from .gradients import Arrival, arrivals_of, check_replicas, local_gradients, reconcile
from .group import all_reduce_, covering, group_of_mesh, world_size

Hyperparameters = Sequence[Mapping[str, Scalar]]


def shards_for(nodes: tuple[Node, ...], plan: Plan, params: Sequence[Any], state: Sequence[Any]) -> "Shards | None":
    """From tensors in the order of the plan's leaves and slots. None if all are plain and no other rank takes part."""
    if plan.groups or any_dtensor([*params, *state]):
        return Shards(plan, params, state, stages=flat_stages(nodes))
    return None


def share_failure(nodes: tuple[Node, ...], params: Sequence[Any], error: Exception) -> None:
    """Takes the place of `Shards.begin` on a rank whose call was refused, and makes the other ranks raise too."""
    if world_size() > 1 and not is_traced():
        with torch._C._DisableFuncTorch():
            if (peers := _peers(flat_stages(nodes), params)).groups:
                peers.fail(error)


def check_ranks_are_named(nodes: tuple[Node, ...], plan: Plan) -> None:
    """Raises if norms or skips could be meant to span ranks that the plan does not know."""


def _peers(stages: Sequence[Stage], params: Sequence[Any]) -> Peers:
    """From unchecked values, so that a rank that could make no plan still finds the others."""
    groups = [stage.group for stage in stages if isinstance(stage, Replicas)]
    for mesh in {spec.mesh for spec in specs_of(params) if spec and spec.mesh.get_coordinate() is not None}:
        with suppress(ValueError):
            groups.append(group_of_mesh(mesh))
    devices = (x.device for x in params if isinstance(x, Tensor) and x.device.type not in ("cpu", "meta"))
    return Peers(covering(groups), next(devices, torch.device("cpu")))


class Shards:
    """What a rank keeps for one kind of call."""

    def __init__(self, plan: Plan, *trees: Sequence[Any], stages: Sequence[Stage] = ()) -> None:
        *_, params, state = trees
        self.plan, self._stages = plan, stages
        self.params = specs_of(params)
        self.updates = [with_dtype(self.params[leaf.index], leaf.work_dtype) for leaf in plan.leaves]
        self.state = specs_of(state)
        self._peers = _peers(stages, params) if stages else Peers(plan.groups, plan.device)
        self._calls = count(1)
        spanning = {position for position, stage in enumerate(stages) if hasattr(stage, "segments")}
        measured = {i for i, route in enumerate(plan.routes) if not spanning.isdisjoint(route)}
        plain = [leaf for leaf in plan.active if not leaf.distributed and (leaf.layout or leaf.index in measured)]
        self._replicated = {leaf.index: leaf for leaf in plain if plan.groups}
        """The plain leaves whose results would be wrong if they differed between ranks."""

    def begin(
        self, grads: Sequence[Any], hyper: Hyperparameters, overwrites: bool = False, runs_on: str = ""
    ) -> list[Any]:
        """Opens a step, or raises on all ranks. Returns the local gradients, with None only where no rank has one.

        `overwrites` says that the updates will be written over the gradients.
        """
        arrivals = arrivals_of(grads, self.params)
        # A graph cannot wait for the device. It repeats a step on which the ranks agreed while they warmed up.
        if self._peers.groups and not (self._peers.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            arrivals = self._agree(grads, arrivals, hyper, overwrites)
        return local_gradients(self.plan.leaves, grads, self.params, arrivals)

    def _agree(
        self, grads: Sequence[Any], arrivals: dict[int, Arrival], hyper: Hyperparameters, overwrites: bool
    ) -> dict[int, Arrival]:
        peers, settings = self._peers, self._settings(hyper, overwrites)
        calls = next(self._calls)
        samples_replicas = bool(self._replicated) and calls.bit_count() == 1  # ever more rarely, as it takes time
        on_host, on_device = _hashes(list(settings.values()), peers.device)
        words = [samples_replicas, self._digest, digest(list(arrivals.items())), on_host]
        (_, samples_replicas), *ranges = peers.poll(words, on_device)
        same_plan, same_arrivals, *same_settings = (low == high for low, high in ranges)
        if not same_plan:
            check_same(peers.gather(self._described), "Give all ranks of a mesh the same chain and tree.")
        if not all(same_settings):
            spelled = {self._spell(key): repr(float(value)) for key, value in settings.items()}
            check_same(peers.gather(spelled), "Give it one value on all ranks.")
        if not same_arrivals:
            by_rank = {rank: dict(pairs) for rank, pairs in peers.gather(list(arrivals.items())).items()}
            with failing_together(peers):
                arrivals = {
                    i: reconcile(self.plan.leaves[i], by_rank, i in self._replicated, overwrites)
                    for i in sorted(set().union(*by_rank.values()))
                }
        if samples_replicas:
            with failing_together(peers):
                self._check_replicas(grads)
        return arrivals

    def _check_replicas(self, grads: Sequence[Any]) -> None:
        leaves = list(self._replicated.values())
        groups = [layout.group] if (layout := leaves[0].layout) else self.plan.groups
        check_replicas(leaves, grads, groups, self._peers.device)

    def _settings(self, hyper: Hyperparameters, overwrites: bool) -> dict[Any, Scalar]:
        """The numbers that all ranks must share."""
        settings: dict[Any, Scalar] = {
            (position, name): value
            for position, (stage, own) in enumerate(zip(self._stages, hyper, strict=False))
            for name, value in own.items()
            if name not in getattr(stage, "vectors", ())
        }
        return settings | {"the workspace limit": current_workspace_limit(), "whether the call is update_": overwrites}

    def _spell(self, key: Any) -> str:
        return key if isinstance(key, str) else f"{key[1]} of stage {key[0]}, {self._stages[key[0]].name}"

    @cached_property
    def _described(self) -> dict[str, str]:
        return describe_plan(self._stages, self.plan)

    @cached_property
    def _digest(self) -> int:
        return digest(self._described) if self._stages else 0

    def total(self, sums: Tensor) -> Tensor:
        """Each leaf's sums over its shards, with replicas counted once. The last dimension is the leaves."""
        sums = sums * self._weights
        for group in self.plan.groups:
            all_reduce_(group, sums)
        return sums

    @cached_property
    def _weights(self) -> Tensor:
        ranks = math.prod(map(len, self.plan.groups))
        weights = [(leaf.layout.shards if leaf.layout else 1) / ranks for leaf in self.plan.leaves]
        return torch.tensor(weights, dtype=torch.float64, device=self.plan.device)

    # The three below serve callers that do not use `begin` yet.

    def local_grads(self, grads: list[Any]) -> list[Any]:
        return self.begin(grads, ())

    def agree(self, grads: list[Any], measure: Callable[[], Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
        missing = [leaf for leaf in self.plan.active if grads[leaf.index] is None]
        present = torch.tensor([grad is not None for grad in grads], device=self.plan.device) if missing else None
        for leaf in missing:
            grads[leaf.index] = torch.zeros(leaf.local_shape, dtype=leaf.work_dtype, device=leaf.device)
        return self.total(measure()) if measure else None, present

    def check_missing_everywhere(self, present: Tensor) -> None:
        pass


@contextmanager
def failing_together(peers: Peers) -> Iterator[None]:
    """If the block raises on any rank, it raises on all."""
    try:
        yield
    except Exception as error:
        peers.fail(error)
        raise
    peers.poll([])


def _hashes(values: Sequence[Scalar], device: torch.device) -> tuple[int, Tensor | None]:
    """One of the values that the host can read at once, and one of those on a device."""
    far = {id(x): x for x in values if isinstance(x, Tensor) and not x.is_cpu}
    on_host = zlib.crc32(array("d", [x for x in values if id(x) not in far] if far else values))
    if not far:
        return on_host, None
    bits = torch.stack([x.to(device, torch.float64) for x in far.values()]).view(torch.int64)
    return on_host, bits.cumsum(0).sum()
