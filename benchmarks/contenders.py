"""The ways to take a whole step, and what a worker process measures of one."""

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
from dmuon_fx.kernels.launch import LAST, Replayer

from . import peers
from .measure import MOST_CALLS, Work, device_events, milliseconds, peak_bytes, seconds
from .peers import LR, WEIGHT_DECAY, Params
from .workloads import Shapes, overlapping_parameters, parameters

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


def _on_triton(params: Params) -> Work:
    step = in_place(recipe(), params)

    def forced() -> None:
        with fx.use_backend("triton"):
            step()

    return forced


def _new_gradients(params: Params) -> Work:
    """Each step gets tensor objects that no step has seen, at other addresses than the step before."""
    tx, first = recipe(), grads_of(params)
    state, memory = tx.init(params), itertools.cycle([first, {name: g.clone() for name, g in first.items()}])
    grads = iter([{name: g.detach() for name, g in next(memory).items()} for _ in range(MOST_CALLS + 1)])
    return lambda: tx.step_(next(grads), state, params)


def _clamp(update: Tensor, state: Any, leaf: fx.LeafView, limit: Tensor) -> tuple[Tensor, Any]:
    return torch.clamp(update, -limit, limit), state


OURS: dict[str, Callable[[Params], Work]] = {
    "step_": partial(in_place, recipe()),
    "new-gradients": _new_gradients,
    "user-stage": partial(in_place, recipe(fx.elementwise(_clamp, limit=0.5))),
    "optimizer": partial(scheduled, recipe()),
    "update": partial(pure, recipe()),
    "polar-express": partial(in_place, recipe(schedule=fx.POLAR_EXPRESS)),
    "triton": _on_triton,
}
GRAM = "gram-newton-schulz"
CONTENDERS: dict[str, Callable[[Params], Work]] = OURS | {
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
    params = overlapping_parameters(shapes, device)
    start = time.perf_counter()
    step = CONTENDERS[name](params)
    seconds(step)
    elapsed = time.perf_counter() - start
    for _ in range(2 * (name == GRAM)):  # it records its graphs on later steps
        seconds(step)
    del step, params
    return {"seconds": elapsed, "reserved": reserved()}


def timing(name: str, shapes: Shapes, device: str) -> Result:
    if device == "cpu":
        return {"ms": milliseconds(CONTENDERS[name](parameters(shapes, device)), repeats=3, warm_up=1)}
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
    with mock.patch.object(Replayer, "run", _one_at_a_time):
        events = device_events(step)
    microseconds: dict[str, float] = {}
    for kernel, _, duration in events:
        microseconds[kernel[:60]] = microseconds.get(kernel[:60], 0) + duration
    muon, adamw = elements(shapes)
    moved = 28 * muon + 32 * adamw  # 4 of each are the clip's
    rate = {"pass TB/s": moved / microseconds["elementwise_pass"] / 1e6} if "elementwise_pass" in microseconds else {}
    return {"launches": len(events), "kernel microseconds": microseconds, **rate}


def _one_at_a_time(self: Replayer, launches: Any, arena: Tensor, *_: Any) -> None:
    """On several streams, a pass's duration would include the products that run beside it."""
    for _lane, launch in sorted(launches, key=lambda entry: entry[0] == LAST):
        launch(arena).run()
