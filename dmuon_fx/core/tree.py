"""Pytrees as flat lists of named leaves."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

PyTree: TypeAlias = Any

_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Leaf:
    """What planning may know of a parameter: never its values."""

    index: int
    path: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @property
    def work_dtype(self) -> torch.dtype:
        return work_dtype(self.dtype)

    def placeholder(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def work_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def flatten(tree: PyTree) -> tuple[list[Any], optree.PyTreeSpec]:
    return optree.tree_flatten(tree, none_is_leaf=True)


def leaf_paths(spec: optree.PyTreeSpec) -> list[str]:
    """Dotted paths, without the prefixes that DDP, torch.compile and activation checkpointing add."""
    split = [[part for part in ".".join(map(str, path)).split(".") if part not in _WRAPPERS] for path in spec.paths()]
    while split and all(len(parts) > 1 and parts[0] == "module" for parts in split):
        split = [parts[1:] for parts in split]
    paths = [".".join(parts) or "param" for parts in split]
    for path, times in Counter(paths).items():
        if times > 1:
            raise ValueError(f"{times} leaves have the path {path!r}, and state is kept by path. Rename one of them.")
    return paths


def check_tensor(tree_name: str, path: str, value: object) -> None:
    where = f"{tree_name} leaf {path!r}"
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{where} is a {type(value).__name__}, not a tensor. "
            "Pass a pytree of tensors, such as dict(model.named_parameters())."
        )
    if value.layout != torch.strided:
        raise TypeError(f"{where} is sparse. Call .to_dense() on it, or build the embedding with sparse=False.")
    if value.is_complex():
        raise TypeError(f"{where} is complex ({value.dtype}). Pass torch.view_as_real() of it.")
    if value.dtype not in _DTYPES:
        raise TypeError(
            f"{where} has dtype {value.dtype}, which cannot be optimized. "
            "Leave it out of the tree, or cast it to float16, bfloat16, float32 or float64."
        )


def describe(tree_name: str, paths: Sequence[str], values: Sequence[Any]) -> list[Leaf]:
    """The tensors among `values`; `Leaf.index` counts those alone."""
    leaves: list[Leaf] = []
    for path, value in zip(paths, values, strict=True):
        if value is not None:
            check_tensor(tree_name, path, value)
            leaves.append(Leaf(len(leaves), path, value.shape, value.dtype, value.device))
    return leaves


def check_untied(paths: Sequence[str], params: Sequence[Any]) -> None:
    seen: dict[int, str] = {}
    for path, param in zip(paths, params, strict=True):
        if param is not None and seen.setdefault(id(param), path) != path:
            raise ValueError(
                f"params leaves {seen[id(param)]!r} and {path!r} are the same tensor, and whether their gradients "
                "add up cannot be known. Keep one of them, as dict(model.named_parameters()) does."
            )


def match(
    tree_name: str, paths: Sequence[str], values: Sequence[Any], param_paths: Sequence[str], params: Sequence[Any]
) -> list[int]:
    """For each entry of `params`, the position of its counterpart in `values`, which is None or fits it."""
    position = {path: i for i, path in enumerate(paths)}
    for path in sorted(position.keys() ^ set(param_paths)):
        has, lacks = (tree_name, "params") if path in position else ("params", tree_name)
        raise ValueError(
            f"{has} has a leaf {path!r} and {lacks} does not. "
            f"Give both trees the same structure, with None in {tree_name} for a parameter to leave alone."
        )
    for path, param in zip(param_paths, params, strict=True):
        value = values[position[path]]
        if value is None:
            continue
        check_tensor(tree_name, path, value)
        if param is None:
            raise ValueError(f"{tree_name} leaf {path!r} is a tensor but its parameter is None. Make both None.")
        if value.shape != param.shape or value.device != param.device:
            raise ValueError(
                f"{tree_name} leaf {path!r} is {tuple(value.shape)} on {value.device} but its parameter is "
                f"{tuple(param.shape)} on {param.device}. Give it the parameter's shape and device."
            )
    return [position[path] for path in param_paths]
