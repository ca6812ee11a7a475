"""Other libraries' steps, configured as ours is. Each takes parameters whose `grad` is set, and returns the step."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

import dmuon_fx as fx

from .measure import Work

LR, WEIGHT_DECAY, MOMENTUM = 3e-4, 0.1, 0.95

Params = dict[str, Tensor]
Orthogonalize = Callable[[Tensor], Tensor]


def in_turn(*parts: Work) -> Work:
    return lambda: [part() for part in parts]


def labelled(params: Params, label: str) -> Params:
    return {name: p for name, p in params.items() if fx.muon_labels(name, p) == label}


def clip(params: Params) -> Work:
    segments = _segments(params)
    return lambda: [clip_grad_norm_(segment, 1.0, foreach=True) for segment in segments]


def pure_clip(params: Params) -> Work:
    """The operations of `clip_grad_norm_`, into new tensors."""

    def clipped(grads: list[Tensor]) -> Any:
        return torch._foreach_mul(grads, (1.0 / (get_total_norm(grads, foreach=True) + 1e-6)).clamp(max=1.0))

    segments = list(map(_grads, _segments(params)))
    return lambda: list(map(clipped, segments))


def _segments(params: Params) -> list[list[Tensor]]:
    return [[*segment.values()] for label in ("muon", "adamw") if (segment := labelled(params, label))]


def adamw(params: Params) -> Work:
    return torch.optim.AdamW(params.values(), LR, weight_decay=WEIGHT_DECAY, fused=True).step


def whole_step(muon: Callable[[Params], Work], params: Params) -> Work:
    """Clipping by segment, `muon` for the hidden matrices, and fused AdamW for the rest."""
    branches = ((muon, labelled(params, "muon")), (adamw, labelled(params, "adamw")))
    return in_turn(clip(params), *(optimizer(leaves) for optimizer, leaves in branches if leaves))


def torch_muon(params: Params) -> Work:
    matrices = [matrix for p in params.values() for matrix in (_parts(p) if p.ndim == 3 else [_flattened(p)])]
    return torch.optim.Muon(matrices, LR, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw").step


def gram_muon(params: Params) -> Work:
    """gram-newton-schulz's own optimizer, compiled for static shapes and with its CUDA graphs."""
    from gram_newton_schulz import Muon

    torch._dynamo.config.automatic_dynamic_shapes = False
    torch._dynamo.config.recompile_limit = 64
    matrices = [_flattened(p) for p in params.values()]
    muon = Muon(matrices, LR, WEIGHT_DECAY, gram_newton_schulz_restart_iterations=[2])
    muon.newton_schulz = gram_newton_schulz(compiled=True)  # the same function, but a second optimizer reuses it
    return muon.step


@cache
def gram_newton_schulz(compiled: bool) -> Any:
    from gram_newton_schulz import GramNewtonSchulz

    return GramNewtonSchulz() if compiled else GramNewtonSchulz(compile_kwargs=None)


def newton_schulz(x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Five plain quintic steps on `[batch, rows, cols]`."""
    if x.shape[1] > x.shape[2]:
        return newton_schulz(x.mT, dtype).mT
    x = x.to(dtype)
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for a, b, c in fx.POLAR_EXPRESS.quintics:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def batched_muon(orthogonalize: Orthogonalize, params: Params) -> Work:
    """Muon by hand: foreach operations, and one call of `orthogonalize` for each shape."""
    matrices = [_flattened(p) for p in params.values()]
    grads, moments = _grads(matrices), [torch.zeros_like(p) for p in matrices]
    alike: dict[torch.Size, list[int]] = {}
    for i, p in enumerate(matrices):
        alike.setdefault(p.shape, []).append(i)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_mul_(moments, MOMENTUM)
        torch._foreach_add_(moments, grads)
        updates = torch._foreach_add(grads, moments, alpha=MOMENTUM)
        torch._foreach_mul_(matrices, 1 - LR * WEIGHT_DECAY)
        for shape, group in alike.items():
            stack = torch.stack([updates[i] for i in group])
            stack.copy_(orthogonalize(stack.view(-1, *shape[-2:])).reshape(stack.shape))
            rate = LR * 0.2 * math.sqrt(max(shape[-2:]))
            torch._foreach_add_([matrices[i] for i in group], stack.unbind(), alpha=-rate)

    return step


def functional_step(
    dtype: torch.dtype, lr: Tensor, grads: Params, state: dict[str, Any], params: Params
) -> tuple[Params, dict[str, Any]]:
    """The whole step in plain operations that torch.func can transform. Matrices take Muon, and vectors AdamW."""
    count, new_params, first, second = state["count"] + 1, {}, {}, {}
    for ndim in (1, 2):
        segment = {name: g for name, g in grads.items() if g.ndim == ndim}
        scale = (1 / (torch.stack([g.norm() for g in segment.values()]).norm() + 1e-6)).clamp_max(1)
        for name, g in segment.items():
            g, p = g * scale, params[name]
            if ndim == 2:
                first[name], second[name] = MOMENTUM * state["m"][name] + g, state["v"][name]
                polar = newton_schulz((g + MOMENTUM * first[name])[None], dtype)[0].to(g.dtype)
                update = 0.2 * math.sqrt(max(g.shape)) * polar + WEIGHT_DECAY * p
            else:
                first[name], second[name] = state["m"][name].lerp(g, 0.1), state["v"][name].lerp(g * g, 0.001)
                update = first[name] / (1 - 0.9**count) / ((second[name] / (1 - 0.999**count)).sqrt() + 1e-8)
            new_params[name] = p - lr * update
    return new_params, {"count": count, "m": first, "v": second}


def functional_state(params: Params) -> dict[str, Any]:
    first, second = ({name: torch.zeros_like(p) for name, p in params.items()} for _ in range(2))
    return {"count": next(iter(params.values())).new_zeros(()), "m": first, "v": second}


def _grads(params: Iterable[Tensor]) -> list[Tensor]:
    return [p.grad for p in params if p.grad is not None]


def _view(p: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    assert p.grad is not None
    result = view(p.detach()).requires_grad_()
    result.grad = view(p.grad)
    return result


def _parts(stack: Tensor) -> list[Tensor]:
    return [_view(stack, lambda x, i=i: x[i]) for i in range(len(stack))]  # type: ignore[misc]


def _flattened(p: Tensor) -> Tensor:
    """A convolution as a matrix on the same memory, whether or not it is channels_last."""
    if p.ndim < 4:
        return p
    return _view(p, lambda x: (x if x.is_contiguous() else x.permute(0, 2, 3, 1)).view(len(x), -1))
