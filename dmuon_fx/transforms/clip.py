"""Gradient clipping by segments, and skipping steps with non-finite gradients."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.stages import Guard, Labels, Sums, Tensors
from ..plan.state import State
from ..runtime.transform import Transform
from .combine import chain
from .custom import reduction, squares
from .labels import muon_labels

_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def _clip(sums: Sums, state: Tensors, **limits: Tensor) -> tuple[Tensors, Tensors]:
    if "max_norm" in limits:
        max_norm = limits["max_norm"]
    else:
        for label in (label for label in sums.names if f"max_norm[{label}]" not in limits):
            raise ValueError(
                f"leaf {sums.examples.get(label)!r} is in the segment {label!r}, but there are limits only as "
                f"{list(limits)}. Add one for it."
            )
        own = [limits[f"max_norm[{label}]"] for label in sums.names]
        max_norm = own[0] if len(own) == 1 else torch.stack(own)
    # min(1, max_norm / norm), in a form whose derivative stays finite when max_norm is infinite.
    norm = sums.root("squares")
    padded = norm + _EPSILON
    scale = torch.minimum(max_norm, padded) / padded
    return {"scale": scale}, {"norm": norm, "coefficient": scale}


def segment_clip(
    max_norm: Hyper | Mapping[str, Hyper | None] | None, *, segments: Labels = muon_labels, name: str = "segment_clip"
) -> Transform:
    """Scale each segment by `min(1, max_norm / (norm + 1e-6))`, where `norm` is the L2 norm of all its leaves.

    `max_norm` is one limit or `{label: limit}`; None measures without clipping. `segments="all"` clips globally.
    Includes `skip_nonfinite()`.
    """
    given = (
        {f"max_norm[{key}]": x for key, x in max_norm.items()}
        if isinstance(max_norm, Mapping)
        else {"max_norm": max_norm}
    )
    limits: dict[str, Any] = {key: math.inf if x is None else check_hyper(key, x, 0) for key, x in given.items()}
    clip = reduction(
        squares, _clip, segments=segments, state=["norm", "coefficient"], records=True, traced=True, name=name, **limits
    )
    return chain(skip_nonfinite(), clip)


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
