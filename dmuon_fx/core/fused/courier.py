"""Serves an exchange's rounds on the kernels."""

from collections.abc import Callable
from typing import Any

from ...kernels.product import Kernels
from ..eager import EagerEngine
from ..exchange import Courier
from ..plan import Exchange
from ..step import Step


def courier_for(step: Step, kernels: Kernels, exchange: Exchange, once: Callable[..., Any]) -> Courier:
    return EagerEngine(step).courier(exchange)
