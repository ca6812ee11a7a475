"""Reads a distributed checkpoint by the keys that it has, where `dcp.load` goes by the keys that it is given."""

import os
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ..plan.tree import PyTree, flatten, leaf_paths
from .contents import path_within


def read_checkpoint(folder: str | os.PathLike[str], key: str, params: PyTree) -> Any:
    """The functional state or optimizer state dict that `dcp.save({key: ...})` wrote, sharded as `params` are.

    Use it where today's state would have other keys: one saved by 0.3, or by another optimizer or chain. `params` is a
    tree or a module. A nested key is dotted. All ranks call it together.
    """
    import torch.distributed.checkpoint as dcp

    leaves, tree = flatten(dict(params.named_parameters()) if isinstance(params, nn.Module) else params)
    like = {path: leaf for path, leaf in zip(leaf_paths(tree), leaves, strict=True) if leaf is not None}
    metadata = dcp.FileSystemReader(folder).read_metadata()
    paths = {name: below for name, path in metadata.planner_data.items() if (below := _below(key, path))}
    if not paths:
        keys = sorted({path[0] for path in metadata.planner_data.values()})
        raise ValueError(f"the checkpoint has nothing under {key!r}. Pass one of its keys, such as {keys[:5]}.")
    items: dict[str, Any] = {}
    for name, path in paths.items():
        item = metadata.state_dict_metadata[name]
        items[name] = _empty(path, item, like) if isinstance(item, dcp.TensorStorageMetadata) else None
    wanted = {name: value for name, value in items.items() if value is None or not value.is_meta}
    dcp.load(wanted, checkpoint_id=folder)

    root: dict[Any, Any] = {}
    for name, value in (items | wanted).items():
        node = root
        for part in paths[name][:-1]:
            node = node.setdefault(part, {})
        node[paths[name][-1]] = value
    return _with_lists(root)


def _below(key: str, path: tuple[Any, ...]) -> tuple[Any, ...]:
    prefixes = list(accumulate(map(str, path), "{}.{}".format))
    return path[prefixes.index(key) + 1 :] if key in prefixes else ()


def _empty(path: tuple[Any, ...], item: Any, like: Mapping[str, Tensor]) -> Tensor:
    """Placed as its parameter if it has that one's shape, and whole otherwise. Another stage's gets no memory."""
    dotted, dtype = ".".join(map(str, path)), item.properties.dtype
    param = like.get(path_within(dotted, like))
    if param is not None and param.shape == item.size and (item.size or dtype.is_floating_point):  # not a count
        return torch.empty_like(param, dtype=dtype)
    is_by_name = dotted.startswith("state.") and not (len(path) > 1 and path[1].isdigit())
    if param is None and is_by_name and item.size:
        return torch.empty(item.size, dtype=dtype, device="meta")
    return torch.empty(item.size, dtype=dtype, device=(next(iter(like.values())) if param is None else param).device)


def _with_lists(node: Any) -> Any:
    """In a checkpoint's paths, only the positions in a list are integers."""
    if not isinstance(node, dict):
        return node
    node = {key: _with_lists(value) for key, value in node.items()}
    return [node[i] for i in sorted(node)] if node and all(isinstance(key, int) for key in node) else node
