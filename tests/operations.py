"""Watches what torch runs. Kernels and compiled loops work on addresses, so they leave no trace here."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Operation(NamedTuple):
    name: str
    shape: torch.Size
    dtype: torch.dtype


class Operations(TorchDispatchMode):
    """Has an entry for each tensor that an operation returns. Under vmap, the shapes include the members."""

    def __init__(self):
        super().__init__()
        self.seen, self.copied_into = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        self.seen += [Operation(name, x.shape, x.dtype) for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.copied_into += args[:1] if name == "copy_" else ()
        return result

    def shapes(self, name):
        return [x.shape for x in self.seen if x.name == name]

    @property
    def dtypes(self):
        return {x.dtype for x in self.seen}

    @property
    def stepped(self):
        """The sizes on which torch took a momentum, Adam or a decay, which each multiply and add."""
        return {shape.numel() for shape in self.shapes("addcmul")} - {0}
