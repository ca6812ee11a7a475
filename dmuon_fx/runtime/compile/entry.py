"""Puts a whole call into dynamo's graph as one node, which the compiler's later stages run on fake tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code

from .. import plans
from .ops import STEPS, as_operator
from .treespec import Spec, Splitter, join

_calls: list[tuple[Spec, tuple[type, ...]]] = []
_results: dict[str, Spec] = {}


def call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], static_shapes: bool) -> Any:
    """`fn(*args, **kwargs)`, in a form that dynamo can trace."""
    if not torch.compiler.is_dynamo_compiling():  # it tried, and broke the graph
        return torch.compiler.disable(fn)(*args, **kwargs)
    state = kwargs.get("state", args[2] if len(args) > 2 and fn.__name__ in STEPS else None)
    splitter = Splitter(count=state.get("count") if isinstance(state, dict) else None)
    spec = splitter.split((fn, args, kwargs))
    key = _register(spec, tuple(splitter.types), plans.epoch)
    outputs = _run(key, splitter.values, static_shapes)
    return join(_result_of(key), splitter.types, outputs)


# Dynamo traces `call` whole, inside its caller, or not at all. It must not resume halfway after a graph break.
skip_code(call.__code__)


@torch.compiler.assume_constant_result
def _register(spec: Spec, types: tuple[type, ...], epoch: str) -> str:
    _calls.append((spec, types))
    return str(len(_calls) - 1)


# The key means nothing to another process. AOTAutograd's cache on disk refuses graphs that hold a function like this.
@torch.compiler.allow_in_graph
def _run(key: str, values: list[Any], static_shapes: bool) -> list[Tensor]:
    spec, types = _calls[int(key)]
    fn, args, kwargs = join(spec, types, list(map(_specialized, values)) if static_shapes else values)
    splitter = Splitter(types)
    _results[key] = splitter.split(as_operator(fn)(*args, **kwargs))
    return splitter.values


@torch.compiler.assume_constant_result
def _result_of(key: str) -> Spec:
    return _results[key]


def _specialized(value: Any) -> Any:
    """Plans are made for one shape. Taking a symbolic size as an int makes the compiler guard it."""
    if isinstance(value, Tensor) and any(isinstance(size, torch.SymInt) for size in value.shape):
        return value.view([int(size) for size in value.shape])
    return value
