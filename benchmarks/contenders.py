"""The ways to take a whole step, and what a worker process measures of one.

The baseline imports this beside an older package, so nothing newer than `recipe` may be used on import.
"""

import gc
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import dmuon_fx as fx

from . import peers
from .measure import MOST_CALLS, Work, device_events, milliseconds, peak_bytes, seconds
from .peers import LR, WEIGHT_DECAY, Params
from .workloads import Shapes, parameters

Result = dict[str, Any]


def recipe(*extra: fx.Transform, **options: Any) -> fx.Transform:
    return fx.chain(fx.segment_clip(1.0), *extra, fx.muon(LR, weight_decay=WEIGHT_DECAY, **options))


def grads_of(params: Params) -> dict[str, Tensor]:
    return {name: p.grad for name, p in params.items() if p.grad is not None}


def in_place(tx: fx.Transform, params: Params) -> Work:
    return partial(tx.step_, grads_of(params), tx.init(params), params)


def pure(tx: fx.Transform, params: Params) -> Work:
    grads, state, params = grads_of(params), tx.init(params), {name: p.detach() for name, p in params.items()}

    def step() -> None:
        nonlocal state, params
        updates, state = tx.update(grads, state, params)
        params = fx.apply_updates(params, updates)

    return step


def scheduled(tx: fx.Transform, params: Params) -> Work:
    optimizer = fx.Optimizer(params, tx)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    return peers.in_turn(optimizer.step, scheduler.step)


def _on_backend(backend: str, params: Params) -> Work:
    step = in_place(recipe(), params)

    def forced() -> None:
        with fx.use_backend(backend):
            step()

    return forced


def _without_float64(params: Params) -> Work:
    """Torch operations, as on a device that has no float64 for the clip's sums."""
    return mock.patch("dmuon_fx.backends.step.has_float64", lambda device: False)(_on_backend("torch", params))


def _new_gradients(params: Params) -> Work:
    """Each step gets tensor objects that no step has seen, at other addresses than the step before."""
    tx, first = recipe(), grads_of(params)
    state, memory = tx.init(params), itertools.cycle([first, {name: g.clone() for name, g in first.items()}])
    grads = iter([{name: g.detach() for name, g in next(memory).items()} for _ in range(MOST_CALLS + 1)])
    return lambda: tx.step_(next(grads), state, params)


def _clamp(update: Tensor, state: Any, leaf: fx.LeafView, limit: Tensor) -> tuple[Tensor, Any]:
    return torch.clamp(update, -limit, limit), state


def _in_place_of_muon(hidden: fx.Transform, params: Params) -> Work:
    """The whole recipe, with another chain for the hidden matrices."""
    rest = fx.adamw_update(LR, weight_decay=WEIGHT_DECAY, decay_vectors=False)
    branches = fx.partition({"muon": hidden, "adamw": rest}, fx.muon_labels)
    return in_place(fx.chain(fx.segment_clip(1.0), fx.skip_nonfinite(), branches), params)


def _hyperball(params: Params) -> Work:
    return _in_place_of_muon(fx.chain(fx.momentum(0.95, nesterov=True), fx.newton_schulz(), fx.hyperball(LR)), params)


def _centred(params: Params) -> Work:
    centre = fx.matrixwise(lambda x: x - x.mean(-1, keepdim=True))
    return _in_place_of_muon(fx.chain(centre, fx.muon_update(LR, weight_decay=WEIGHT_DECAY)), params)


def _rearranged(ends: str | tuple[str, ...], view: fx.Rearrange, params: Params, **options: Any) -> Work:
    return in_place(recipe(matrices={name: view for name in params if name.endswith(ends)}, **options), params)


def _transposed(params: Params) -> Work:
    """The hidden matrices and their gradients lie in memory by columns."""
    for p in peers.labelled(params, "muon").values():
        grad, p.grad = p.grad, None
        p.data = p.data.mT.contiguous().mT
        p.grad = grad.mT.contiguous().mT
    return in_place(recipe(), params)


_QKV = ("q_proj.weight", "k_proj.weight", "v_proj.weight")

BASELINE = "baseline"
"""`step_` of another checkout."""
VARIANTS: dict[str, Callable[[Params], Work]] = {
    "normuon": lambda params: in_place(recipe(normuon_beta=0.95), params),
    "hyperball": _hyperball,
    "centred": _centred,
    "normuon-in-out": partial(_rearranged, "proj.weight", fx.Rearrange("i o -> o i"), normuon_beta=0.95),
    "transposed": _transposed,
    "heads-by-rows": partial(_rearranged, _QKV, fx.Rearrange("(heads d) i -> heads d i", d=128)),
    "heads-by-columns": partial(_rearranged, "o_proj.weight", fx.Rearrange("o (heads d) -> heads o d", d=128)),
}
OURS: dict[str, Callable[[Params], Work]] = {
    "step_": partial(in_place, recipe()),
    "new-gradients": _new_gradients,
    "user-stage": partial(in_place, recipe(fx.elementwise(_clamp, limit=0.5))),
    "optimizer": partial(scheduled, recipe()),
    "monitored": lambda params: in_place(fx.monitor(recipe()), params),
    "monitored-by-label": lambda params: in_place(fx.monitor(recipe(), fx.muon_labels), params),
    "update": partial(pure, recipe()),
    "polar-express": partial(in_place, recipe(schedule=fx.POLAR_EXPRESS)),
    "triton": partial(_on_backend, "triton"),
    "torch": _without_float64,
    **VARIANTS,
}
GRAM = "gram-newton-schulz"
CONTENDERS: dict[str, Callable[[Params], Work]] = OURS | {
    BASELINE: OURS["step_"],
    GRAM: partial(peers.whole_step, peers.gram_muon),
    "torch-muon": partial(peers.whole_step, peers.torch_muon),
    "adamw": lambda params: peers.in_turn(peers.clip(params), peers.adamw(params)),
}


def elements(shapes: Shapes) -> tuple[int, int]:
    """How many take Muon, and how many AdamW."""
    leaves = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    muon = sum(map(Tensor.numel, peers.labelled(leaves, "muon").values()))
    return muon, sum(map(math.prod, shapes.values())) - muon


def reserved() -> int:
    """What the allocator cannot give back."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def first_step(name: str, shapes: Shapes, device: str) -> Result:
    """From building the optimizer to the end of its first step."""
    params = parameters(shapes, device)
    start = time.perf_counter()
    step = CONTENDERS[name](params)
    seconds(step)
    elapsed = time.perf_counter() - start
    for _ in range(2 * (name == GRAM)):  # it records its graphs on later steps
        seconds(step)
    del step, params
    return {"seconds": elapsed, "reserved": reserved()}


def timing(name: str, shapes: Shapes, device: str) -> Result:
    repeats, warm_up = (3, 1) if device == "cpu" else (9, 4)
    result = {"ms": milliseconds(CONTENDERS[name](parameters(shapes, device)), repeats, warm_up)}
    reserved()  # frees the step's memory for the next contender
    return result


def timing_with_memory(name: str, shapes: Shapes, device: str) -> Result:
    outside_before = _outside_allocator()
    step = CONTENDERS[name](parameters(shapes, device))
    result = {"ms": milliseconds(step, repeats=9), "scratch GiB": peak_bytes(step) / 2**30}
    muon, adamw = elements(shapes)
    # Parameters, gradients and moments are not counted.
    tensors = 12 * muon + 16 * adamw + 4 * muon * (name == "adamw") + 4 * (muon + adamw) * (name == "new-gradients")
    held = reserved() - tensors + max(0, _outside_allocator() - outside_before)
    return result | {"held GiB": held / 2**30}


def _outside_allocator() -> int:
    """Such as CUDA graphs. It counts every process's memory, but the others are idle."""
    taken = reserved()
    free, total = torch.cuda.mem_get_info()
    return total - free - taken


def profiled(name: str, shapes: Shapes, device: str) -> Result:
    """Launches are slower ever after, so this comes last in a process."""
    reserved()
    step = CONTENDERS[name](parameters(shapes, device))
    seconds(step)
    if name not in OURS:
        return {"launches": len(device_events(step))}
    with mock.patch("dmuon_fx.kernels.launch.Launcher.prepare", lambda self, *_: self.run_one_by_one):
        # On several streams, a pass's duration would include the products that run beside it.
        events = device_events(step)
    microseconds: dict[str, float] = {}
    for kernel, _, duration in events:
        microseconds[kernel[:60]] = microseconds.get(kernel[:60], 0) + duration
    muon, adamw = elements(shapes)
    moved = 28 * muon + 32 * adamw  # 4 of each are the clip's
    rate = {"pass TB/s": moved / microseconds["elementwise_pass"] / 1e6} if "elementwise_pass" in microseconds else {}
    return {"launches": len(events), "kernel microseconds": microseconds, **rate}
