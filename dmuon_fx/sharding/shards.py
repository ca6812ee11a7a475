"""A sharded call's edges: ranks agree on it, DTensors become local tensors, and sums span the ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..capture import is_capturing
from ..modes import is_traced
from ..plan.hyper import Scalar
from ..plan.plan import Plan
from ..plan.stages import Node, Reduction, Replicas, Stage, flat_stages
from ..settings import current_workspace_limit
from .agreement import Peers, check_same, describe_plan, digest, failing_together, hash_numbers
from .costs import Link, current_link
from .dtensor import any_dtensor, specs_of, with_dtype
from .gradients import Arrival, Arrivals, check_replicas, place_gradients_, reconcile
from .group import all_reduce_, covering, group_of_mesh, world_size
from .owners import Exchange
from .pipeline import Independent, Pipeline, Pipelined
from .rounds import Rounds, rounds_of
from .state import read_owners

Hyperparameters = Sequence[Mapping[str, Scalar]]

_OVERWRITES = "whether the call is update_"


def shards_for(plan: Plan, params: Sequence[Any], state: Sequence[Any]) -> "Shards | None":
    """From tensors in the order of the plan's leaves and slots. None if all are plain and no other rank takes part."""
    marked = any(isinstance(stage, Pipelined | Replicas) and len(stage.group) > 1 for stage in plan.stages)
    return Shards(plan, params, state) if marked or any_dtensor([*params, *state]) else None


def share_failure(nodes: tuple[Node, ...], params: Sequence[Any], error: Exception) -> None:
    """Takes the place of `Shards.begin` on a rank whose call was refused, and makes the other ranks raise too."""
    if world_size() > 1 and not is_traced():
        with torch._C._DisableFuncTorch():
            for peers in _peers(flat_stages(nodes), params):
                peers.fail(error)


def check_ranks_are_named(plan: Plan) -> None:
    """Raises if norms or skips could be meant to span ranks that the plan does not know."""
    pipelines = {stage.group for stage in plan.stages if isinstance(stage, Pipelined)}
    if len(pipelines) > 1:
        raise ValueError("the chain calls pipelined_over() with several process groups. Keep one.")
    if any(len(set(pipeline.ranks) & set(group.ranks)) > 1 for pipeline in pipelines for group in plan.groups):
        raise ValueError(
            "pipelined_over() names some of the same ranks that share this tree's tensors. Pass it the group that has "
            'one rank of each pipeline stage, such as mesh["pp"].get_group().'
        )
    reach = math.prod(map(len, plan.groups))
    if pipelines or reach >= world_size() or any(isinstance(stage, Independent) for stage in plan.stages):
        return
    for stage in (x.stage for read in plan.reads if read.over_leaves for x in read.reductions):
        raise ValueError(
            f"{stage.name} takes norms of the whole model, but this tree reaches only {reach} of the {world_size()} "
            "ranks. Say what the others hold, by adding one of these anywhere in the chain:\n"
            "  fx.pipelined_over(group)   other pipeline stages\n"
            "  fx.replicated_over(group)  copies of these plain tensors, as under DDP; the ranks then share the work\n"
            "  fx.independent()           nothing that concerns this tree, or copies that step on their own"
        )


def _peers(stages: Sequence[Stage], params: Sequence[Any]) -> tuple[Peers, Peers]:
    """The ranks that share these tensors, and the other pipeline stages. The values need not have been checked."""
    groups = [stage.group for stage in stages if isinstance(stage, Replicas)]
    for mesh in {spec.mesh for spec in specs_of(params) if spec and spec.mesh.get_coordinate() is not None}:
        with suppress(ValueError):
            groups.append(group_of_mesh(mesh))
    pipeline = [stage.group for stage in stages if isinstance(stage, Pipelined)][:1]
    devices = (x.device for x in params if isinstance(x, Tensor) and x.device.type not in ("cpu", "meta"))
    on_gpu = any(spec and spec.mesh.device_type == "cuda" for spec in specs_of(params))  # FSDP2 may offload shards
    device = next(devices, torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"))
    return Peers(covering(groups), device), Peers(covering(pipeline), device)


class Shards:
    """What a rank keeps for one kind of call."""

    def __init__(self, plan: Plan, params: Sequence[Any], state: Sequence[Any]) -> None:
        self.plan, self.params, self.state = plan, specs_of(params), specs_of(state)
        self.updates = [with_dtype(self.params[leaf.index], leaf.work_dtype) for leaf in plan.leaves]
        self._peers, self._stages = _peers(plan.stages, params)
        self.pipeline = Pipeline(self._stages, plan) if self._stages.groups else None
        self._owners, self._arrivals = read_owners(plan, state), Arrivals(self.params)
        self._vectors = {i: x.vectors for i, x in enumerate(plan.stages) if isinstance(x, Reduction) and x.vectors}
        """By position, the hyperparameters that may differ between ranks."""
        summed = {i for i, stage in enumerate(plan.stages) if isinstance(stage, Reduction) and stage.over == "leaf"}
        plain = [x for x in plan.active if not x.distributed and (x.layout or summed & set(plan.routes[x.index]))]
        self._replicated = {leaf.index: leaf for leaf in plain if plan.groups}
        """The plain leaves whose results would be wrong if they differed between ranks."""
        self._calls_users_functions = any(x.matrix and not x.matrix.stage.schedule for x in plan.fusions)
        self.grads_as_given = True
        """False if in the step under way some were summed, redistributed or missing."""
        self._calls = 0
        self._link: Link | None = None
        """None unless all ranks run the same kernels, which replicas need in order to recompute a matrix."""
        self._may_fail = False
        """Whether the step under way ends with a poll, and so can put errors off until then."""
        self._failure: Exception | None = None

    def begin(
        self,
        grads: Sequence[Any],
        local: list[Any],
        params: Sequence[Any] | None,
        hyper: Hyperparameters,
        overwrites: bool,
        runs_on: str,
    ) -> None:
        """Opens a step, or raises on all ranks. Leaves None in `local`, the gradients' shards, only if all ranks do.

        `overwrites` says that the updates will be written over the gradients, and `runs_on` names the backend.
        """
        arrivals, self._calls, self._failure = self._arrivals.of(grads, params), self._calls + 1, None
        # A graph cannot wait for the device. It repeats a step on which the ranks agreed while they warmed up.
        can_wait = not is_capturing(self._peers.device)
        # The first step compiles the kernels, and a user's function may raise for one matrix alone.
        self._may_fail = can_wait and (self._calls == 1 or self._calls_users_functions)
        try:
            if self._peers.groups and can_wait:
                arrivals = self._agree(grads, arrivals, self._settings(hyper, overwrites), runs_on)
            if self.pipeline:
                self.pipeline.check_one_tree()
        except Exception as error:
            self._stages.fail(error)
            raise
        if self.pipeline:
            absent = [self.plan.leaves[i].path for i, arrival in arrivals.items() if not arrival]
            self._may_fail = self.pipeline.begin(absent, self._may_fail, can_wait)
        self.grads_as_given = all(arrival is False for arrival in arrivals.values())
        place_gradients_(local, self.plan.leaves, grads, self.params, arrivals)

    def attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """For work without collectives. After it has failed, this rank keeps the others company until `finish`."""
        if self._failure is None:
            try:
                return work(*arguments)
            except Exception as error:
                if not self._may_fail:
                    raise
                self._failure = error
        return None

    def finish(self) -> None:
        """Raises on all ranks if an attempt has failed on any."""
        if self.pipeline:
            self.pipeline.finish()
        failure, self._failure = self._failure, None
        if self._may_fail:
            with failing_together(self._stages), failing_together(self._peers):
                if failure:
                    raise failure

    def rounds_of(self, exchange: Exchange) -> Rounds:
        return rounds_of(exchange, self._link, self._owners)

    def total_(self, sums: Tensor) -> Tensor:
        """Each leaf's sums over its shards, with replicas counted once. The last dimension is the leaves."""
        if self._weights is not None:
            sums *= self._weights
        for group in self.plan.groups:
            all_reduce_(group, sums)
        return sums

    def _agree(
        self, grads: Sequence[Any], arrivals: dict[int, Arrival], settings: Mapping[Any, Scalar], runs_on: str
    ) -> dict[int, Arrival]:
        peers = self._peers
        samples = bool(self._replicated) and self._calls.bit_count() == 1  # ever more rarely, as it takes time
        try:
            link, (on_host, on_device) = current_link(), hash_numbers(list(settings.values()), peers.device)
        except Exception as error:
            peers.fail(error)
            raise
        words = [samples, self._may_fail, digest([runs_on, link]), self._digest, digest([*arrivals.items()]), on_host]
        (_, any_samples), (_, any_may_fail), *ranges = peers.poll(words, on_device)
        same_hardware, same_plan, same_arrivals, *same_settings = (low == high for low, high in ranges)
        self._may_fail, self._link = bool(any_may_fail), link if same_hardware else None
        if not same_plan:
            check_same(peers.gather(self._described), "Give all ranks of a mesh the same chain and tree.")
        if not all(same_settings):
            spelled = {self._spell(key): repr(float(value)) for key, value in settings.items()}
            check_same(peers.gather(spelled), "Give it one value on all ranks.")
        if not same_arrivals:
            by_rank = {rank: dict(pairs) for rank, pairs in peers.gather([*arrivals.items()]).items()}
            with failing_together(peers):
                arrivals = {
                    i: reconcile(self.plan.leaves[i], by_rank, i in self._replicated, bool(settings[_OVERWRITES]))
                    for i in sorted(set().union(*by_rank.values()))
                }
        if any_samples:
            leaves = list(self._replicated.values())
            with failing_together(peers):
                groups = [layout.group] if (layout := leaves[0].layout) else self.plan.groups
                check_replicas(leaves, grads, groups, peers.device)
        return arrivals

    def _settings(self, hyper: Hyperparameters, overwrites: bool) -> dict[Any, Scalar]:
        """The numbers that all ranks must share."""
        settings: dict[Any, Scalar] = {
            (position, name): value
            for position, own in enumerate(hyper)
            for name, value in own.items()
            if name not in self._vectors.get(position, ())
        }
        return settings | {"the workspace limit": current_workspace_limit(), _OVERWRITES: overwrites}

    def _spell(self, key: Any) -> str:
        return key if isinstance(key, str) else f"{key[1]} of stage {key[0]}, {self.plan.stages[key[0]].name}"

    @cached_property
    def _described(self) -> dict[str, str]:
        return describe_plan(self.plan, self._owners)

    @cached_property
    def _digest(self) -> int:
        return digest(self._described)

    @cached_property
    def _weights(self) -> Tensor | None:
        ranks = math.prod(map(len, self.plan.groups))
        weights = [(leaf.layout.shards if leaf.layout else 1) / ranks for leaf in self.plan.leaves]
        return None if set(weights) <= {1} else torch.tensor(weights, dtype=torch.float64, device=self.plan.device)
