"""Watching and guarding a run: logs of RMS values, and skipping steps whose norm spikes."""

import math
from functools import partial

import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.stages import Labels, Sums, Tensors
from ..plan.state import State
from ..runtime.transform import Transform
from .combine import chain
from .custom import reduction, squares
from .norms import both_squares

_STEPS_TO_EARN_A_SKIP = 16  # a power of two, so that float32 counts them exactly


def _rms(sums: Sums, **terms: str) -> Tensors:
    """From `field=term`. An empty leaf's is zero."""
    assert isinstance(sums.size, Tensor)
    norms = {field: sums.root(term) for field, term in terms.items()}
    root_size = sums.size.to(next(iter(norms.values())).dtype).clamp_min(1).sqrt()
    return {field: norm / root_size for field, norm in norms.items()}


def _log_input(sums: Sums, state: Tensors) -> tuple[Tensors, Tensors]:
    return {}, _rms(sums, grad_rms="squares")


def _log_output(sums: Sums, state: Tensors) -> tuple[Tensors, Tensors]:
    return {}, _rms(sums, update_rms="update", param_rms="param")


def monitor(tx: Transform, segments: Labels | None = None, *, name: str = "monitor") -> Transform:
    """`tx`, with a record of the RMS of each leaf's gradient, update and parameter. `monitor_stats` reads it.

    With `segments`, there is one record for each label. The parameter is measured before the step. A skipped step is
    recorded too, with the update that it did not apply.
    """
    log = partial(reduction, segments=segments, coefficients=(), records=True, traced=True)
    return chain(
        log(squares, _log_input, state=["grad_rms"], name=f"{name}_input"),
        tx,
        log(both_squares, _log_output, state=["update_rms", "param_rms"], name=f"{name}_output"),
    )


def monitor_stats(state: State, name: str = "monitor") -> dict[str, Tensor]:
    """The last step's `{"grad_rms/<path or label>": ..., "update_rms/...": ..., "param_rms/...": ...}`.

    The values are 0-d tensors on the device, which later steps leave alone. Nothing waits for the device.
    """
    if f"{name}_input" not in state:
        raise ValueError(f"the state has no monitor named {name!r}. Wrap the chain in fx.monitor(), or pass name=.")
    fields = {**state[f"{name}_input"], **state.get(f"{name}_output", {})}  # frozen leaves have no output
    stats = {f"{field}/{label}": value for field, values in fields.items() for label, value in values.items()}
    return dict(zip(stats, torch.stack(list(stats.values())).unbind(), strict=True))


def _spikes(sums: Sums, state: Tensors, factor: Tensor, decay: Tensor, patience: Tensor) -> tuple[Tensors, Tensors]:
    norm, average, weight, skips = sums.root("squares"), state["log_average"], state["weight"], state["skips"]
    finite = norm < math.inf
    usable = finite & (norm > 0)
    # The average is of logarithms, so that it soon forgets a huge norm, and float32 holds any.
    log_norm = norm.masked_fill(~usable, 1).log()
    spike = usable & (weight > 0) & (log_norm > average + factor.log())
    skip = spike & (skips + 1 <= patience)
    taken = usable & ~skip

    new_weight = (decay * weight).masked_fill(spike, 0) + 1  # a spike that is taken starts the average afresh
    earned = (skips - 1 / _STEPS_TO_EARN_A_SKIP).clamp_min(0)
    return {"skip": skip | ~finite}, {
        "norm": norm,
        "log_average": torch.where(taken, average + (log_norm - average) / new_weight, average),
        "weight": torch.where(taken, new_weight, weight),
        "skips": torch.where(skip, skips + 1, torch.where(taken, earned, skips)),
    }


def skip_spikes(
    factor: Hyper = 4.0,
    *,
    decay: Hyper = 0.99,
    patience: Hyper = 5,
    segments: Labels = "all",
    name: str = "skip_spikes",
) -> Transform:
    """Skip the whole step if a segment's norm is over `factor` times its running geometric mean, or is not finite.

    A segment may skip `patience` spikes, and earns one back for every 16 steps that it takes. A spike beyond that is a
    lasting rise: the step is taken, and the mean starts afresh. Skipped and zero norms do not enter the mean.
    """
    return reduction(
        squares,
        _spikes,
        segments=segments,
        coefficients=["skip"],
        state=["norm", "log_average", "weight", "skips"],
        records=True,
        traced=True,
        name=name,
        factor=check_hyper("factor", factor, 1),
        decay=check_hyper("decay", decay, 0, below=1),
        patience=check_hyper("patience", patience, 0, below=math.inf),
    )
