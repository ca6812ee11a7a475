"""Chooses how a step runs."""

from .binding import Binding
from .eager import EagerEngine
from .step import Engine, Step


def engine_for(step: Step, binding: Binding) -> Engine:
    return EagerEngine(step)


def backend() -> str:
    """Which kernels this machine will run, as one line."""
    return "torch"
