"""Users' functions inside cached plans.

A plan outlives the chain that it was made for, so that a chain rebuilt with new numbers finds it again. It therefore
holds users' functions weakly. It also keeps what they answered during planning, so that `init` can ask them again.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from ..modes import TrialMode, in_plain_torch
from .stages import Stage
from .tree import new_dataclass

_PACKAGE = __name__.rsplit(".", 2)[0] + "."
_SCALARS = (int, float, str, np.number)
_LONGEST_LIST = 8
_recording: ContextVar["Answers | None"] = ContextVar("answers", default=None)


class UserFunction:
    """A weak proxy, which equals its function. A plan is used only for an equal chain, which keeps that alive."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._ids = _ids(fn)
        self._ref: Callable[[], Any]
        try:
            self._ref = weakref.WeakMethod(fn) if isinstance(fn, MethodType) else weakref.ref(fn)
        except TypeError:  # its class has __slots__
            self._ref = lambda: fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (answers := _recording.get()) is None:
            return self._ref()(*args, **kwargs)
        answers.reached_user = True
        if answers.asking:  # it is being traced
            answers.traced[self] = []
        return ask(lambda: self._ref()(*args, **kwargs))

    def constants(self) -> list[object]:
        return _constants(self._ref(), (), depth=4)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._ref(), name)

    def __eq__(self, other: object) -> bool:
        other = other._ref() if isinstance(other, UserFunction) else other
        return self._ids == _ids(other) and self._ref() is not None

    def __hash__(self) -> int:
        return hash(self._ids)


def _ids(fn: object) -> tuple[int, ...]:
    """A bound method is a new object on each access."""
    return (id(fn.__self__), id(fn.__func__)) if isinstance(fn, MethodType) else (id(fn),)


def _constants(value: Any, names: Sequence[object], depth: int) -> list[object]:
    """The numbers and strings that a function can read from outside, through the attributes and keys that it names."""
    if isinstance(value, _SCALARS):
        return [value]
    parts: Sequence[object] = ()
    if isinstance(value, FunctionType):
        code, scope = value.__code__, value.__globals__
        names = (*code.co_names, *(x for x in code.co_consts if isinstance(x, str)))
        parts = [*(value.__closure__ or ()), *(scope[name] for name in code.co_names if name in scope)]
    elif isinstance(value, CellType):
        with suppress(ValueError):  # it is empty
            return _constants(value.cell_contents, names, depth)
    elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
        parts, names = (value.__func__, value.__self__), value.__func__.__code__.co_names
    elif isinstance(value, partial):
        parts = (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, list | tuple):
        parts = value[:_LONGEST_LIST]
    elif entries := value if isinstance(value, dict) else getattr(value, "__dict__", None):
        if callable(value) and isinstance(call := type(value).__call__, FunctionType):
            names = (*names, *call.__code__.co_names)
        parts = [entries[name] for name in names if name in entries]
    return [x for part in parts for x in _constants(part, names, depth - 1)] if depth else []


def weakened[T](value: T) -> T:
    """A chain's nodes, or any part of them, with weak proxies for users' functions and no hyperparameter values."""
    return _weakened(value, {})  # type: ignore[no-any-return]


def _weakened(value: Any, proxies: dict[int, UserFunction]) -> Any:
    """Returns `value` itself if there is nothing to replace in it."""
    if type(value) in (tuple, list, dict):
        old = list(value.values() if isinstance(value, dict) else value)
        new = [_weakened(part, proxies) for part in old]
        if all(map(is_, new, old)):
            return value
        return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)
    if is_dataclass(type(value)) and is_ours(value):
        return _weakened_dataclass(value, proxies)
    if isinstance(value, partial):
        parts = (value.func, value.args, value.keywords)
        if _weakened(parts, {}) is parts:
            return value
    elif not callable(value) or is_ours(value):
        return value
    return proxies.setdefault(id(value), UserFunction(value))


def _weakened_dataclass(value: Any, proxies: dict[int, UserFunction]) -> Any:
    old = {field.name: getattr(value, field.name) for field in fields(value)}
    new = {field.name: _weakened(old[field.name], proxies) for field in fields(value) if field.compare}
    # An equal chain keeps a function alive only if some compared field has it.
    new |= {name: proxies.get(id(part), part) for name, part in old.items() if name not in new}
    if isinstance(value, Stage):
        new["hyper"] = {name: _without_value(x) for name, x in value.hyper.items()}
    return value if all(new[name] is old[name] for name in old) else new_dataclass(type(value), new)


def _without_value(hyper: object) -> object:
    is_vector = isinstance(hyper, Tensor) and hyper.ndim
    return torch.empty(hyper.shape, dtype=hyper.dtype, device="meta") if is_vector else math.nan  # type: ignore[attr-defined]


def is_ours(value: object) -> bool:
    if isinstance(value, FunctionType):  # a local function may have captured anything
        return value.__globals__.get("__name__", "").startswith(_PACKAGE) and "<locals>" not in value.__qualname__
    return type(value).__module__.startswith(_PACKAGE)


class Answers:
    """What users' functions said while one plan was made."""

    def __init__(self) -> None:
        self.given: list[tuple[Callable[[], Any], str]] = []
        self.traced: dict[UserFunction, list[object]] = {}
        """The rules that became formulas, each with the Python values that it could read then."""
        self.asking = False
        self.reached_user = False

    def record[T](self, make: Callable[[], T]) -> T:
        token = _recording.set(self)
        try:
            return make()
        finally:
            _recording.reset(token)
            self.traced = {rule: rule.constants() for rule in self.traced}

    def formulas_hold(self) -> bool:
        """Quick enough for every step: the rules are traced again only if a value that they can read has changed."""
        now = {rule: rule.constants() for rule in self.traced}
        if now != self.traced and not self.still_hold():
            return False
        self.traced = now
        return True

    def still_hold(self) -> bool:
        """Asks every question again."""

        def ask_again() -> bool:
            with TrialMode():
                return all(_spell(_outcome(question)) == answer for question, answer in self.given)

        return not self.given or in_plain_torch(ask_again)


def ask[T](question: Callable[[], T]) -> T:
    """`question()`. While a plan is made, its answer is recorded if it came from a user's function."""
    answers = _recording.get()
    if answers is None or answers.asking:
        return question()
    answers.asking = True
    with TrialMode():
        answer = _outcome(question)
    if answers.reached_user:
        answers.given.append((question, _spell(answer)))
    answers.asking = answers.reached_user = False
    if isinstance(answer, Exception):
        raise answer
    return answer


def _outcome[T](question: Callable[[], T]) -> T | Exception:
    try:
        return question()
    except Exception as error:  # the planner goes on after some trials that fail
        return error


def _spell(answer: Any) -> str:
    """As text, which holds on to nothing. A trial tensor's values mean nothing."""
    if isinstance(answer, str):
        return answer
    return repr(optree.tree_map(lambda x: (x.shape, x.dtype) if isinstance(x, Tensor) else x, answer))
