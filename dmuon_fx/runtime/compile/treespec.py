"""Splits a call's arguments into graph values and a constant treespec of everything else, and joins them again.

Dynamo traces the splitting, and so guards all that it reads: a compiled step serves any chain of the same structure.
"""

import dataclasses
import inspect
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, install_guard

from ...plan.hyper import resolve
from ...plan.stages import Replicas, Stage
from ...plan.tree import new_dataclass
from ...plan.user_functions import is_ours, weakened
from ...sharding.pipeline import Pipelined

type Spec = int | tuple[str, Any, tuple[Spec, ...]]
"""A tensor's position among the values, or `(kind, detail, parts)`."""

_pinned: list[Callable[[], Any]] = []
"""References to functions and other objects. Those that a call brings in are weak: its guards prove them alive."""
_guarded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Splitter:
    def __init__(self, types: Sequence[type] = (dict, list, tuple), count: Tensor | None = None) -> None:
        self.values: list[Any] = []
        """Tensors and, under dynamo, numbers, which may be symbolic."""
        self.types = list(types)
        """Specs give types by position, since dynamo cannot take one from a function that it does not trace."""
        self.count = count
        """The step at which schedules are evaluated."""

    def split(self, value: Any) -> Spec:
        if isinstance(value, (Replicas, Pipelined)) or (
            isinstance(value, Tensor) and type(value).__name__ == "DTensor"
        ):
            torch._dynamo.graph_break()  # a step over several ranks runs between graphs: compile without fullgraph
        if isinstance(value, Tensor):
            return self._value(value)
        if value is None or isinstance(value, (bool, str, torch.dtype, torch.device)):
            return ("constant", value, ())
        if isinstance(value, dict):
            return ("dict", (self._type(value), tuple(value.keys())), self._parts(list(value.values())))
        if isinstance(value, (list, tuple, deque)):
            return ("sequence", self._type(value), self._parts(list(value)))
        if isinstance(value, partial):
            return ("partial", None, self._parts([value.func, value.args, value.keywords]))
        if isinstance(value, MethodType):
            return ("method", None, self._parts([value.__func__, value.__self__]))
        if not isinstance(value, FunctionType) and hasattr(type(value), "__dataclass_fields__"):
            names = tuple([field.name for field in dataclasses.fields(value)])
            return ("dataclass", (self._type(value), names), tuple([self._field(value, name) for name in names]))
        if not torch.compiler.is_dynamo_compiling():
            return ("constant", value, ())
        if isinstance(value, (int, float)):
            return ("number", self._value(value), ())
        comptime(_pin)
        return ("pinned", _last_pinned(), ())

    def _parts(self, parts: list[Any]) -> tuple[Spec, ...]:
        return tuple([self.split(part) for part in parts])

    def _value(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _type(self, value: Any) -> int:
        for i, known in enumerate(self.types):
            if known is type(value):
                return i
        self.types.append(type(value))
        return len(self.types) - 1

    def _field(self, owner: Any, name: str) -> Spec:
        if not (name == "hyper" and isinstance(owner, Stage)):
            value = getattr(owner, name)
            if not torch.compiler.is_dynamo_compiling() and is_ours(owner) and _is_guarded(value):
                return ("constant", weakened(value), ())
            return self.split(value)
        if not torch.compiler.is_dynamo_compiling():  # an operator takes them apart from its chain, which then folds
            return ("constant", {}, ())
        # Schedules run in the user's graph, where the tensors that they capture are inputs like any other.
        hyper = [0.0 if self.count is None else resolve(key, value, self.count) for key, value in owner.hyper.items()]
        parts = [self._value(x) if isinstance(x, Tensor) else ("hyper", self._value(x), ()) for x in hyper]
        return ("dict", (self._type({}), tuple(owner.hyper.keys())), tuple(parts))


def _pin(context: ComptimeContext) -> None:
    """Keeps a function or other object, and guards its identity: dynamo alone takes closures of one code as equal."""
    variable = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    value = variable.value if hasattr(variable, "value") else variable.as_python_constant()
    _pinned.append(lambda: value)
    if variable.source:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        with suppress(TypeError):  # its class has __slots__
            _pinned[-1], _guarded[id(value)] = weakref.ref(value), value
    in_graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    if any(isinstance(x, Tensor) and x in in_graph for x in _captured_by(value)):
        # The graph writes its inputs only at its end, so the rule would read an old value.
        context.graph_break("a rule captures a tensor that the compiled function uses. Pass it as a keyword.")


def _captured_by(value: Any) -> list[Any]:
    if not isinstance(value, FunctionType):
        return [*getattr(value, "__dict__", {}).values(), *getattr(value, "_buffers", {}).values()]
    with suppress(ValueError):  # a cell is empty
        scopes = inspect.getclosurevars(value)
        return [*scopes.nonlocals.values(), *scopes.globals.values()]
    return []


def _is_guarded(value: Any) -> bool:
    parts = (value.__self__, value.__func__) if isinstance(value, MethodType) else (value,)
    return all(id(part) in _guarded for part in parts)


@torch.compiler.assume_constant_result
def _last_pinned() -> str:
    return str(len(_pinned) - 1)


def fold(spec: Spec, types: Sequence[Any]) -> Spec:
    """Joins now the parts that hold no tensor. Every later `join` shares them, so nothing may change them."""
    if isinstance(spec, int) or spec[0] == "constant":
        return spec
    kind, detail, specs = spec
    parts = tuple(fold(part, types) for part in specs)
    if all(not isinstance(part, int) and part[0] == "constant" for part in parts):
        return ("constant", join((kind, detail, parts), types, ()), ())
    return (kind, detail, parts)


def join(spec: Spec, types: Sequence[Any], values: Sequence[Any]) -> Any:
    """The inverse of `Splitter.split`."""
    if isinstance(spec, int):
        return values[spec]
    kind, detail, specs = spec
    if kind == "constant":
        return detail
    parts = [values[part] if isinstance(part, int) else join(part, types, values) for part in specs]
    if kind == "dict":
        items, container = {key: parts[i] for i, key in enumerate(detail[1])}, types[detail[0]]
        return defaultdict(None, items) if container is defaultdict else container(items)
    if kind == "sequence":
        return types[detail](*parts) if hasattr(types[detail], "_fields") else types[detail](parts)
    if kind == "dataclass":
        return new_dataclass(types[detail[0]], dict(zip(detail[1], parts, strict=True)))
    if kind == "partial":
        return partial(parts[0], *parts[1], **parts[2])
    if kind == "method":
        return MethodType(*parts)
    if kind == "pinned":
        return _pinned[int(detail)]()
    number = values[detail]
    if kind == "hyper" and isinstance(number, torch.SymFloat):
        # Dynamo saw this number change. As a factor of a tensor it stays an input, and later values compile nothing.
        return torch.ones((), dtype=torch.float64, device="cpu") * number  # type: ignore[operator]
    return int(number) if isinstance(number, int | torch.SymInt) else float(number)
