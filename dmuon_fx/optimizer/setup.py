"""What an Optimizer was given, and the chain and groups under which a saved state goes on as it was."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..plan.labels import Routing
from ..plan.stages import Labels, Replicas, map_labels
from ..runtime.checks import check_untied
from ..runtime.transform import Transform
from ..sharding.pipeline import Independent
from ..transforms.combine import chain
from ..transforms.distributed import replicated_over
from ..transforms.labels import with_model
from .groups import CHAIN, Group, SharedTensors, chain_options, named_params, paths_of, routes_of, split_group
from .saved import FORMER_ROUTING, Saved, match_names


class Setup:
    def __init__(self, tx: Transform, model: nn.Module | None, entries: Group) -> None:
        for key in sorted(entries.keys() - chain_options(tx).keys() - {"capturable", "foreach", "fused"}):
            raise TypeError(f"fx.Optimizer got the keyword {key!r}, which nothing in the chain reads. Remove it.")
        is_replicated = isinstance(model, DistributedDataParallel) and not model.parameters_to_ignore
        if is_replicated and not any(isinstance(stage, Replicas | Independent) for stage in tx.stages):
            tx = chain(replicated_over(model.process_group), tx)  # type: ignore[union-attr]
        self.chains = {"names": tx, FORMER_ROUTING: Transform(map_labels(tx.nodes, _with_former_views))}
        """By routing: each that a state may have been saved with."""
        if model is not None:
            self.chains["module"] = Transform(map_labels(tx.nodes, lambda labels: with_model(labels, model)))
        self.routing = "names" if model is None else "module"
        self.tensors = SharedTensors()
        self._entries = entries
        self._model = None if model is None else weakref.ref(model)
        self._given: list[Group] = []
        """The groups as they were passed, with names in place of the parameters."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_model": None}

    def add_group(self, tx: Transform, groups: list[Group], group: Group) -> None:
        """Appends a part of `group` for each route. On an error nothing has changed."""
        named, added = named_params(groups), _with_names(group, self._model() if self._model else None)
        for name, param in added:
            if name in named:
                raise ValueError(f"two parameters are named {name!r}. Pass each once, under a name of its own.")
            if not (param.is_leaf or param.retains_grad):
                raise ValueError(f"{name!r} is the result of an operation, so it gets no gradient. Pass a leaf tensor.")
            named[name] = param
        check_untied(list(named), list(named.values()))
        given = {"capturable": False, **self._entries, **group, "param_names": [name for name, _ in added]}
        del given["params"]
        groups += split_group(tx, given, named, [each.get("name", "") for each in groups], self.tensors)
        self._given.append(given)
        self.tensors.separate(groups)

    def chain_for(self, saved: Saved, named: Mapping[str, Tensor]) -> tuple[str, Transform]:
        """The routing that `saved` was made with. Where the rules have changed since, its own labels hold."""
        routing = saved.routing if saved.routing in self.chains else "names"
        tx, stages_of = self.chains[routing], saved.stages()
        route_of, paths = routes_of(tx, named), paths_of(named)
        held: defaultdict[str, set[str]] = defaultdict(set, format={"views"})  # `routing` has settled the views
        saved_name, fits = match_names(list(named), saved.names), True
        for name in saved_name:
            passed = {tx.stages[position].name for position in route_of[name].positions}
            for stage in stages_of[saved_name[name]] & {each.name for each in tx.stages}:
                held[stage].add(paths[name])
                fits &= stage in passed
        if fits:
            return routing, tx
        resumed = Transform(map_labels(tx.nodes, lambda x: x.resumed(held) if isinstance(x, Routing) else x))
        # The state of AdamW alone would fit too, by sending everything there. It had other branches.
        route_of, branch_of = routes_of(resumed, named), saved.branches()
        is_same = all(branch_of[x] in (None, "/".join(route_of[name].labels)) for name, x in saved_name.items())
        return routing, resumed if is_same else tx

    def regroup(self, tx: Transform, groups: Sequence[Group]) -> list[tuple[Group, Group]]:
        """The groups that this chain's routing makes: each as a dict to keep, and the members to give it."""
        named = named_params(groups)
        branch_of = {name: "/".join(route.labels) for name, route in routes_of(tx, named).items()}
        pairs = [(group, {branch_of[name] for name in group["param_names"]}) for group in groups]
        if all(len(own) == 1 and group.get(CHAIN, min(own)) in own for group, own in pairs):
            return [(group, {CHAIN: min(own)}) for group, own in pairs]
        if sorted(name for given in self._given for name in given["param_names"]) != sorted(named):
            raise ValueError(
                "the state was saved under another routing, and param_groups was changed by hand, so it cannot be "
                "split anew. Add groups with add_param_group(), or call fx.import_state()."
            )
        found: list[tuple[Group, Group]] = []
        for given in self._given:
            kept = {group.get(CHAIN): group for group in groups if group["param_names"][0] in given["param_names"]}
            for new in split_group(tx, given, named, [members["name"] for _, members in found], self.tensors):
                found.append((kept.get(new[CHAIN], new), {key: new[key] for key in ("params", "param_names", "name")}))
        return found


def _with_former_views(labels: Labels) -> Labels:
    return labels.former() if hasattr(labels, "former") else labels


def _with_names(group: Group, model: nn.Module | None) -> list[tuple[str, Tensor]]:
    if "tx" in group:  # ZeroRedundancyOptimizer copies its keywords into the groups
        raise TypeError(
            "ZeroRedundancyOptimizer cannot wrap fx.Optimizer: each rank would clip and skip alone. Under DDP, put "
            "fx.replicated_over() in the chain to share the work. To shard the state too, use FSDP2's fully_shard."
        )
    params, names = group["params"], group.get("param_names")
    if isinstance(params, set):
        raise TypeError("the parameters are in a set, whose order changes between runs. Pass a list.")
    if isinstance(params, nn.Module | Mapping):
        params = params.named_parameters() if isinstance(params, nn.Module) else params.items()
    items: Sequence[Any] = [params] if isinstance(params, Tensor) else list(params)
    name_of: dict[Tensor, str] = {} if model is None else {param: name for name, param in model.named_parameters()}
    if names is not None and all(isinstance(item, Tensor) for item in items):
        if len(names) != len(items):
            raise ValueError(f"a group has {len(items)} params but {len(names)} param_names. Give each a name.")
        items = list(zip(names, items, strict=True))
    pairs = [(name_of[item], item) if isinstance(item, Tensor) and item in name_of else item for item in items]
    for pair in pairs:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Tensor)):
            raise TypeError(
                f"fx.Optimizer routes parameters by name, but got a {type(pair).__name__} that it cannot name. "
                "Pass the model itself or model.named_parameters(), or pass the module that holds it as model=."
            )
    return pairs
