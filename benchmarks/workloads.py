"""Parameter shapes of the benchmark models, by name."""

import math

import torch
from torch import Tensor

Shapes = dict[str, tuple[int, ...]]


def decoder(
    layers: int, width: int, queries: int, keys: int, hidden: int, vocabulary: int = 0, experts: int = 0
) -> Shapes:
    layer: Shapes = {"o_proj.weight": (width, queries), "norm1.weight": (width,), "norm2.weight": (width,)}
    for name, rows in (("q", queries), ("k", keys), ("v", keys)):
        layer[f"{name}_proj.weight"] = (rows, width)
    for name, shape in (("gate", (hidden, width)), ("up", (hidden, width)), ("down", (width, hidden))):
        layer |= {f"{name}_experts": (experts, *shape)} if experts else {f"{name}_proj.weight": shape}
    return repeated(layer, layers) | ({"embed.weight": (vocabulary, width)} if vocabulary else {})


def gpt2(layers: int, width: int, vocabulary: int = 50257, positions: int = 1024) -> Shapes:
    layer: Shapes = {f"norm{i}.{kind}": (width,) for i in (1, 2) for kind in ("weight", "bias")}
    for name, rows, cols in (("qkv", 3, 1), ("o", 1, 1), ("up", 4, 1), ("down", 1, 4)):
        layer |= {f"{name}_proj.weight": (rows * width, cols * width), f"{name}_proj.bias": (rows * width,)}
    return repeated(layer, layers) | {"embed.weight": (vocabulary, width), "pos_embed.weight": (positions, width)}


def repeated(layer: Shapes, times: int) -> Shapes:
    return {f"layers.{i}.{name}": shape for i in range(times) for name, shape in layer.items()}


WORKLOADS = {
    "gpt2-124m": gpt2(12, 768),
    "qwen3-0.6b": decoder(28, 1024, 2048, 1024, 3072, vocabulary=151936),
    "llama-1b": decoder(16, 2048, 2048, 512, 8192, vocabulary=128256),
    "llama-8b-rank": decoder(4, 4096, 4096, 1024, 14336),  # an eighth of the layers: one rank's share on 8 GPUs
    "moe-rank": decoder(8, 2048, 4096, 512, 768, experts=16),  # the experts that are local to one rank
}


def random_tree(shapes: Shapes, device: str = "cuda", dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    return {name: 0.02 * torch.randn(shape, device=device, dtype=dtype) for name, shape in shapes.items()}


def with_gradients(params: dict[str, Tensor], grads: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, p in params.items():
        p.requires_grad_().grad = grads[name]
    return params


def parameters(shapes: Shapes, device: str, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    return with_gradients(random_tree(shapes, device, dtype), random_tree(shapes, device, dtype))


def overlapping_parameters(shapes: Shapes, device: str) -> dict[str, Tensor]:
    """Windows into one buffer: they compile and plan as real ones do, in a fraction of the memory."""
    buffer = 0.02 * torch.randn(max(map(math.prod, shapes.values())) + 128 * len(shapes), device=device)

    def windows(first: int) -> dict[str, Tensor]:
        starts = zip(shapes.items(), range(first, len(buffer), 128), strict=False)
        return {name: buffer[start:][: math.prod(shape)].view(shape).data for (name, shape), start in starts}

    return with_gradients(windows(0), windows(64))
