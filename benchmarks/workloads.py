"""Parameter shapes of the benchmark models, by name."""

from itertools import pairwise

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


def vit(layers: int, width: int) -> Shapes:
    blocks = {name: shape for name, shape in gpt2(layers, width).items() if name.startswith("layers.")}
    stem = {"patch_embed.weight": (width, 3, 16, 16), "pos_embed": (1, 197, width), "cls_token": (1, 1, width)}
    return stem | blocks | {"head.weight": (1000, width), "head.bias": (1000,)}


def resnet50() -> Shapes:
    convolutions: Shapes = {"conv1": (64, 3, 7, 7)}
    inputs = 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        convolutions[f"layer{stage + 1}.0.downsample"] = (4 * width, inputs, 1, 1)
        for block in range(blocks):
            shapes = (width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)
            convolutions |= {f"layer{stage + 1}.{block}.conv{i + 1}": shape for i, shape in enumerate(shapes)}
            inputs = 4 * width
    norms = {f"{name}_bn.{kind}": shape[:1] for name, shape in convolutions.items() for kind in ("weight", "bias")}
    weights = {f"{name}.weight": shape for name, shape in convolutions.items()}
    return weights | norms | {"fc.weight": (1000, inputs), "fc.bias": (1000,)}


def mlp(*widths: int) -> Shapes:
    layers = list(enumerate(pairwise(widths)))
    return {f"{i}.weight": (rows, cols) for i, (cols, rows) in layers} | {f"{i}.bias": w[1:] for i, w in layers}


def lora(base: Shapes, rank: int) -> Shapes:
    layers = {name.removesuffix("weight"): shape for name, shape in base.items() if name.endswith("proj.weight")}
    downs = {f"{name}lora_A.weight": (rank, cols) for name, (_, cols) in layers.items()}
    return downs | {f"{name}lora_B.weight": (rows, rank) for name, (rows, _) in layers.items()}


def repeated(layer: Shapes, times: int) -> Shapes:
    return {f"layers.{i}.{name}": shape for i in range(times) for name, shape in layer.items()}


WORKLOADS = {
    "gpt2-124m": gpt2(12, 768),
    "qwen3-0.6b": decoder(28, 1024, 2048, 1024, 3072, vocabulary=151936),
    "llama-1b": decoder(16, 2048, 2048, 512, 8192, vocabulary=128256),
    "llama-8b-rank": decoder(4, 4096, 4096, 1024, 14336),  # an eighth of the layers: one rank's share on 8 GPUs
    "moe-rank": decoder(8, 2048, 4096, 512, 768, experts=16),  # the experts that are local to one rank
}
MODELS = WORKLOADS | {"llama-284m": decoder(16, 1024, 1024, 512, 4096, vocabulary=32000)}


def random_tree(shapes: Shapes, device: str = "cuda", dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    return {name: 0.02 * torch.randn(shape, device=device, dtype=dtype) for name, shape in shapes.items()}


def with_gradients(params: dict[str, Tensor], grads: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, p in params.items():
        p.requires_grad_().grad = grads[name]
    return params


def parameters(shapes: Shapes, device: str, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    return with_gradients(random_tree(shapes, device, dtype), random_tree(shapes, device, dtype))
