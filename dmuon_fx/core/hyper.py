"""Hyperparameters: numbers, live 0-d tensors, or functions of the step."""

import math
from collections.abc import Callable
from numbers import Real
from typing import TypeAlias

from torch import Tensor

Scalar: TypeAlias = float | Tensor
Hyper: TypeAlias = Scalar | Callable[[Tensor], Scalar]


def check_hyper(name: str, value: Hyper, low: float = -math.inf, below: float | None = None) -> Hyper:
    """`value` in its plain form. Only numbers are held to the bounds: reading a tensor would wait for its device."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} has shape {tuple(value.shape)}. Pass a 0-d tensor; to try many values, use vmap.")
        return value
    if callable(value):
        return value
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}. Pass a number, a 0-d tensor or a function of the step.")
    number = float(value)
    if not (number >= low and (below is None or number < below)):
        bounds = f"at least {low:g}" + ("" if below is None else f" and below {below:g}")
        raise ValueError(f"{name} is {value}. It must be {bounds}.")
    return number


def resolve(name: str, value: Hyper, count: Tensor) -> Scalar:
    if callable(value):
        value = check_hyper(f"the schedule for {name}", value(count))
    assert not callable(value)
    return value.reshape(()) if isinstance(value, Tensor) and value.ndim else value
