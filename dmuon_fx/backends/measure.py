"""From squared norms to scales, and to whether the step counts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..modes import constant
from ..plan.hyper import Scalar, as_tensor
from ..plan.plan import Measure, Plan

HyperByPosition = Sequence[Mapping[str, Scalar]] | Mapping[int, Mapping[str, Scalar]]


class Measurement(NamedTuple):
    norms: Tensor
    scales: Tensor


class Verdict(NamedTuple):
    """What the raw gradients' norms decide."""

    finite: Tensor | None
    measurements: dict[int, Measurement]
    """By the position of each normwise stage that sees the raw gradients."""


def judge(plan: Plan, squares: Tensor, hyper: HyperByPosition, differentiated: bool) -> Verdict:
    finite = squares.sum() < torch.inf if plan.guarded else None
    measurements = {x.position: measure(x, squares, hyper[x.position], differentiated) for x in plan.raw_measures}
    return Verdict(finite, measurements)


def root(squares: Tensor, differentiated: bool) -> Tensor:
    """Its derivative at zero is zero."""
    if not differentiated:
        return squares.sqrt()
    zero = squares == 0
    return (squares + zero).sqrt() * ~zero


def measure(phase: Measure, squares: Tensor, hyper: Mapping[str, Scalar], differentiated: bool) -> Measurement:
    stage, members = phase.stage, constant(phase.members)
    squares = squares[members] if stage.segments is None else torch.where(members, squares, 0.0).sum(1)
    norms = root(squares, differentiated)
    keywords = {name: as_tensor(value, norms.dtype, norms.device) for name, value in hyper.items()}
    if stage.per_segment:
        keywords = {stage.per_segment: torch.stack([keywords[label] for label in phase.labels])}
    return Measurement(norms, stage.checked(stage.rule(norms, **keywords), norms))
