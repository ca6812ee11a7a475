"""Interfaces and untuned inputs, each with the peers that can do the same."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.func import grad, vmap

import dmuon_fx as fx

from . import peers
from .contenders import grads_of, in_place, pure, recipe, scheduled
from .measure import Work
from .peers import LR, WEIGHT_DECAY, Orthogonalize, Params
from .workloads import WORKLOADS, Shapes, decoder, gpt2, lora, mlp, parameters, repeated, resnet50, vit, with_gradients

OURS = "dmuon_fx"
GRAM = "gram-newton-schulz*"

Contender = Callable[[Params], Work]
Functional = tuple[Callable[[Params], Any], Callable[[Tensor, Params, Any, Params], tuple[Params, Any]]]
"""`init(params) -> state` and `step(lr, grads, state, params) -> (params, state)`."""


@dataclass(frozen=True)
class Case:
    shapes: Shapes
    contenders: dict[str, Contender]
    muon_on_kernels: bool = True
    make: Callable[[Shapes, str], Params] = parameters
    shrinks: bool = True
    """On the CPU, its sides are divided by four."""


def _loops(contender: Callable[[Orthogonalize, Params], Work]) -> dict[str, Contender]:
    ways: dict[str, Orthogonalize] = {
        "bf16 loop": peers.newton_schulz,
        "fp32 loop": partial(peers.newton_schulz, dtype=torch.float32),
        GRAM: lambda x: peers.gram_newton_schulz(compiled=False)(x),
    }
    return {name: partial(contender, way) for name, way in ways.items()}


_MUONS = _loops(peers.batched_muon) | {"torch.optim.Muon": peers.torch_muon}
_STEP = partial(in_place, recipe())


def whole(shapes: Shapes, ours: Contender = _STEP, **options: Any) -> Case:
    others: dict[str, Contender] = {name: partial(peers.whole_step, muon) for name, muon in _MUONS.items()}
    return Case(shapes, {OURS: ours, **others}, **options)


def small_leaves(count: int) -> Shapes:
    return repeated({"weight": (32, 64), "bias": (32,)}, count // 2)


def _on_gradients(tx: fx.Transform, params: Params) -> Work:
    return partial(tx.update, grads_of(params), tx.init(params))


def _over_gradients(tx: fx.Transform, params: Params) -> Work:
    return partial(tx.update_, grads_of(params), tx.init(params))


def _by_shape(orthogonalize: Orthogonalize, params: Params) -> Work:
    alike: dict[torch.Size, list[Tensor]] = {}
    for g in grads_of(params).values():
        alike.setdefault(g.shape, []).append(g)
    return lambda: [orthogonalize(torch.stack(group)).float().unbind() for group in alike.values()]


def _on_one_tensor(orthogonalize: Orthogonalize, params: Params) -> Work:
    (x,) = grads_of(params).values()
    return lambda: orthogonalize(x).float()


def _channels_last(shapes: Shapes, device: str) -> Params:
    trees = ({name: _last(x) for name, x in grads_of(parameters(shapes, device)).items()} for _ in range(2))
    return with_gradients(*trees)


def _last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _unaligned(shapes: Shapes, device: str) -> Params:
    """Gradients as FSDP2 and DDP leave them: views into one bucket, here each an element off a 16-byte boundary."""
    params = parameters(shapes, device)
    sizes = [p.numel() for p in params.values()]
    views = (0.02 * torch.randn(1 + sum(sizes), device=device))[1:].split(sizes)
    return with_gradients(params, {name: x.view(shapes[name]) for name, x in zip(params, views, strict=True)})


def _functional_step(lr: Tensor, grads: Params, state: Any, params: Params) -> tuple[Params, Any]:
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(lr, weight_decay=WEIGHT_DECAY))
    updates, state = tx.update(grads, state, params)
    return fx.apply_updates(params, updates), state


_FUNCTIONALS: dict[str, Functional] = {
    OURS: (recipe().init, _functional_step),
    "bf16 loop": (peers.functional_state, partial(peers.functional_step, torch.bfloat16)),
    "fp32 loop": (peers.functional_state, partial(peers.functional_step, torch.float32)),
}


def _functional(contender: Callable[[Functional, Params], Work], *names: str) -> dict[str, Contender]:
    return {name: partial(contender, _FUNCTIONALS[name]) for name in names or _FUNCTIONALS}


def _ensemble(functional: Functional, params: Params, models: int = 16) -> Work:
    init, step = functional
    stacked, grads = (
        {name: 0.02 * torch.randn(models, *p.shape, device=p.device) for name, p in params.items()} for _ in range(2)
    )
    rates = torch.full((models,), LR, device=params["0.bias"].device)
    return partial(vmap(step), rates, grads, vmap(init)(stacked), stacked)


def _loss(params: Params, x: Tensor) -> Tensor:
    for i in range(len(params) // 2):
        x = torch.tanh(x @ params[f"{i}.weight"].T + params[f"{i}.bias"])
    return x.square().mean()


def _train(step: Any, lr: Tensor, params: Params, state: Any, x: Tensor) -> tuple[Params, Any]:
    return step(lr, grad(_loss)(params, x), state, params)


def _training_inputs(params: Params) -> tuple[Tensor, Params, Tensor]:
    first = params["0.weight"]
    batch = torch.randn(64, first.shape[1], device=first.device)
    return first.new_tensor(LR), {name: p.detach() for name, p in params.items()}, batch


def _meta_gradient(functional: Functional, params: Params, steps: int = 3) -> Work:
    (init, step), (lr, start, x) = functional, _training_inputs(params)

    def loss_after_training(lr: Tensor) -> Tensor:
        params, state = start, init(start)
        for _ in range(steps):
            params, state = _train(step, lr, params, state, x)
        return _loss(params, x)

    return partial(grad(loss_after_training), lr)


@cache
def _compiled_train() -> Any:
    return torch.compile(_train, fullgraph=True)


def _compiled(functional: Functional, params: Params) -> Work:
    (init, step), (lr, params, x) = functional, _training_inputs(params)
    return partial(_compiled_train(), step, lr, params, init(params), x)


def _alone(tx: fx.Transform, ours: Callable[..., Work], others: dict[str, Contender]) -> dict[str, Contender]:
    return {OURS: partial(ours, tx), **others}


_GPT = WORKLOADS["gpt2-124m"]
_MATRICES = {name: shape for name, shape in _GPT.items() if name.endswith("proj.weight")}
_MLP = mlp(784, 512, 512, 10)
_BFLOAT16 = partial(parameters, dtype=torch.bfloat16)
_CLIP = _alone(fx.segment_clip(1.0), _over_gradients, {"clip_grad_norm_": peers.clip})
_PURE_CLIP = _alone(fx.segment_clip(1.0), _on_gradients, {"foreach clip": peers.pure_clip})
_ADAMW = _alone(fx.adamw_update(LR, weight_decay=WEIGHT_DECAY), in_place, {"fused AdamW": peers.adamw})

CASES = {
    "step_": whole(_GPT, shrinks=False),
    "update": whole(_GPT, partial(pure, recipe())),
    "Optimizer.step": whole(_GPT, partial(scheduled, recipe())),
    "orthogonalize": Case(
        {"x": (16, 1024, 4096)}, {OURS: partial(_on_one_tensor, fx.orthogonalize), **_loops(_on_one_tensor)}
    ),
    "newton_schulz": Case(_MATRICES, _alone(fx.newton_schulz(), _on_gradients, _loops(_by_shape))),
    "muon_update": Case(_MATRICES, _alone(fx.muon_update(LR, weight_decay=WEIGHT_DECAY), in_place, _MUONS)),
    "adamw_update": Case(_GPT, _ADAMW, muon_on_kernels=False),
    "segment_clip": Case(_GPT, _CLIP, muon_on_kernels=False),
    "segment_clip-pure": Case(_GPT, _PURE_CLIP, muon_on_kernels=False),
    "segment_clip-bf16": Case(_GPT, _CLIP, muon_on_kernels=False, make=_BFLOAT16),
    "segment_clip-channels_last": Case(resnet50(), _CLIP, muon_on_kernels=False, make=_channels_last),
    "segment_clip-mlp": Case(_MLP, _CLIP, muon_on_kernels=False, shrinks=False),
    "vmap-ensemble": Case(_MLP, _functional(_ensemble)),
    "meta-gradient": Case(_MLP, _functional(_meta_gradient), muon_on_kernels=False),
    "meta-gradient-2048": Case(mlp(2048, 2048, 2048, 10), _functional(_meta_gradient), muon_on_kernels=False),
    "compiled-training": Case(_MLP, _functional(_compiled, OURS, "bf16 loop")),
    "mlp": whole(_MLP, shrinks=False),
    "resnet-50": whole(resnet50()),
    "channels_last": whole(resnet50(), make=_channels_last),
    "vit-b": whole(vit(12, 768)),
    "lora-16": whole(lora(WORKLOADS["llama-1b"], 16)),
    "5000-leaves": whole(small_leaves(5000), shrinks=False),
    "5000-leaves-adamw": Case(small_leaves(5000), _ADAMW, muon_on_kernels=False, shrinks=False),
    "5000-leaves-clip": Case(small_leaves(5000), _CLIP, muon_on_kernels=False, shrinks=False),
    "200-shapes": whole({f"{i}.weight": (128 + 32 * (i // 10), 200 + 136 * (i % 10)) for i in range(200)}),
    "width-1600": whole(gpt2(6, 1600)),
    "width-2880": whole(decoder(2, 2880, 4096, 512, 2880, experts=4)),
    "1001x3003": whole(repeated({"weight": (1001, 3003)}, 8)),
    "8192x28672": whole({"weight": (8192, 28672)}),
    "bf16": whole(_GPT, make=_BFLOAT16),
    "unaligned": whole(_GPT, make=_unaligned),
    "one-1024x1024": whole({"weight": (1024, 1024)}),
    "64x65536": whole(repeated({"weight": (64, 65536)}, 4)),
    "one-128x131072": whole({"weight": (128, 131072)}),
    "small-experts": whole(decoder(2, 512, 512, 512, 128, experts=128)),
}
