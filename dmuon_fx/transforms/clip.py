"""Gradient clipping by segments, and skipping steps with non-finite gradients."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.stages import Guard, Labels, Normwise
from ..plan.state import State
from ..runtime.transform import Transform
from .combine import chain, snapshot
from .labels import muon_labels

_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def _coefficients(norms: Tensor, max_norm: Tensor) -> Tensor:
    # min(1, max_norm / norm), in a form whose derivative stays finite when max_norm is infinite.
    padded = norms + _EPSILON
    return torch.minimum(max_norm, padded) / padded


def segment_clip(
    max_norm: Hyper | Mapping[str, Hyper | None] | None, *, segments: Labels = muon_labels, name: str = "segment_clip"
) -> Transform:
    """Scale each segment by `min(1, max_norm / (norm + 1e-6))`, where `norm` is the L2 norm of all its leaves.

    `max_norm` is one limit or `{label: limit}`; None measures without clipping. `segments="all"` clips globally.
    Includes `skip_nonfinite()`.
    """
    by_label = isinstance(max_norm, Mapping)
    limits = max_norm if isinstance(max_norm, Mapping) else {"max_norm": max_norm}
    stage = Normwise(
        name=name,
        rule=_coefficients,
        segments=snapshot(segments),
        hyper={key: math.inf if limit is None else check_hyper("max_norm", limit, 0) for key, limit in limits.items()},
        per_segment="max_norm" if by_label else None,
        records=True,
        replayable=True,
    )
    return chain(skip_nonfinite(), Transform((stage,)))


def clip_stats(state: State, name: str = "segment_clip") -> dict[str, dict[str, Tensor]]:
    """`{label: {"norm", "coefficient"}}` of the last step, as tensors on the device that later steps leave alone."""
    if "coefficient" not in state.get(name, ()):
        raise ValueError(
            f"the state has no segment_clip stage named {name!r}. Put fx.segment_clip() in the chain, or pass name=."
        )
    record = state[name]
    return {
        label: {field: record[field][label].clone() for field in ("norm", "coefficient")} for label in record["norm"]
    }


def skip_nonfinite() -> Transform:
    """Skip the whole step, and count it in `state["skipped"]`, if any raw gradient holds an infinity or a NaN."""
    return Transform((Guard(name="skip_nonfinite"),))
