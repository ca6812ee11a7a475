"""What torch.compile runs in place of the package's Python. Imported on first use: torch._dynamo takes seconds."""

import functools
from collections.abc import Callable

import torch


def compilable[**P, T](fn: Callable[P, T], static_shapes: bool = True) -> Callable[P, T]:
    """Makes torch.compile record the operations that `fn` runs, without reading its Python."""

    @functools.wraps(fn)
    def entry(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            from .entry import call

            return call(fn, args, kwargs, static_shapes)
        return fn(*args, **kwargs)

    return entry
