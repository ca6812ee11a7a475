"""How a module uses a weight: which of its elements form one matrix, with outputs as rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ...plan.matrices import Batch, Flatten, MatrixView, Rearrange
from .names import NoView, is_vector, route_by_name

_LINEAR = re.compile(r"(Linear|Dense|Conv1D)(?![a-z]|Attention)")
_EXPERTS = re.compile(r"Expert|GroupedLinear|Mo[eE](MLP|Block|Layer)?\b")
_INPUTS = ("in_features", "input_size")
_EXPERT_COUNT = re.compile(r"(num|n)_(\w+_)?experts$")
_GROUP_COUNT = re.compile(r"^((num|n)_)?groups$")
_WRITES_TO_THE_STREAM = re.compile(r"w2|down|wo\b")


@dataclass(frozen=True)
class Weight:
    """A parameter that a layer multiplies its input by. For a convolution the widths count channels."""

    view: MatrixView
    inputs: int
    outputs: int
    is_filter: bool = False
    is_depthwise: bool = False


def read_weight(module: nn.Module, path: str, name: str, shape: Sequence[int]) -> Weight | None:
    """The module's parameter `name` as a layer's weight; None if the module's type does not say that it is one."""
    kinds = " ".join(class_names(module))
    if len(shape) < 2 or 0 in shape or "bias" in name:
        return None
    if isinstance(module, (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)):
        return _matrices(shape, transposed=False) if len(shape) == 2 else None
    if name == "weight" and len(shape) > 2 and re.search(r"[cC]onv", kinds):
        return _convolution(shape, getattr(module, "groups", 1), bool(re.search("Transpose|Deconv", kinds)))
    if name == "weight" and _LINEAR.search(kinds) and (len(shape) == 2 or _width(module, _INPUTS) in shape[-2:]):
        return _linear(module, shape, "Conv1D" in kinds)
    if _EXPERTS.search(kinds) or re.search(r"experts|moe(\.|$)", path):
        is_table = route_by_name(f"{path}.{name}"[1:], shape) is NoView.ADAMW or re.search(r"Norm\b", kinds)
        return None if is_table else _experts(module, name, shape)
    return None


def read_adapter(wrapper: nn.Module, half: str, weight: Weight) -> MatrixView:
    """The view of a LoRA half. On a stack of experts, PEFT lays the experts' adapters side by side in each half."""
    count = expert_count(wrapper)
    if count is None:
        return weight.view
    return Rearrange("(e r) i -> e r i" if half == "lora_A" else "o (r e) -> e o r", e=count)


def class_names(module: nn.Module) -> list[str]:
    """Types are matched by name, so that no model library is imported. TorchScript keeps only the name."""
    return [getattr(module, "original_name", ""), *(kind.__name__ for kind in type(module).__mro__)]


def expert_count(module: nn.Module) -> int | None:
    return _count(module, _EXPERT_COUNT)


def _count(module: nn.Module, attribute: re.Pattern[str]) -> int | None:
    counts = (value for key, value in vars(module).items() if isinstance(value, int) and attribute.search(key))
    return next((count for count in counts if count > 1), None)


def _matrices(shape: Sequence[int], transposed: bool) -> Weight:
    if transposed:
        return Weight(Rearrange("i o -> o i" if len(shape) == 2 else "... i o -> ... o i"), shape[-2], shape[-1])
    return Weight(Batch(), shape[-1], shape[-2])


def _linear(module: nn.Module, shape: Sequence[int], is_conv1d: bool) -> Weight:
    """transformers' Conv1D is a linear layer that keeps its weight as (inputs, outputs)."""
    transposed = is_conv1d or shape[-2] == _width(module, _INPUTS) != shape[-1]
    groups = _count(module, _GROUP_COUNT)
    if groups and len(shape) == 2 and shape[0] % groups == 0 and not transposed:  # block-diagonal
        return Weight(Rearrange("(g o) i -> g o i", g=groups), shape[1] * groups, shape[0])
    return _matrices(shape, transposed)


def _convolution(shape: Sequence[int], groups: int, transposed: bool) -> Weight:
    """Each group is a matrix of its own."""
    view: MatrixView
    if transposed:
        inputs, outputs = shape[0], shape[1] * groups
        view = Rearrange("(g i) o ... -> g (o ...) i", g=groups)
    else:
        inputs, outputs = shape[1] * groups, shape[0]
        view = Rearrange("(g o) ... -> g o (...)", g=groups) if groups > 1 else Flatten()
    return Weight(view, inputs, outputs, is_filter=True, is_depthwise=inputs == groups)


def _experts(module: nn.Module, name: str, shape: Sequence[int]) -> Weight | None:
    count = expert_count(module)
    if len(shape) == 2:  # laid end to end, if the module's own sizes say so
        sizes = {value for value in vars(module).values() if isinstance(value, int)}
        if count is None or shape[0] == count or not {shape[0] / count, shape[1]} <= sizes:
            return None
        rows, cols = shape[0] // count, shape[1]
        if _is_transposed(module, name, (rows, cols)):
            return Weight(Rearrange("(e i) o -> e o i", e=count), rows, cols)
        return Weight(Rearrange("(e o) i -> e o i", e=count), cols, rows)
    if is_vector(shape[-2:]):
        return None
    return _matrices(shape, _is_transposed(module, name, shape))


def _is_transposed(experts: nn.Module, name: str, shape: Sequence[int]) -> bool:
    if isinstance(declared := getattr(experts, "is_transposed", None), bool):
        return declared
    if _WRITES_TO_THE_STREAM.search(name):
        return shape[-1] == _width(experts, ["hidden_size"]) != shape[-2]
    return shape[-2] == _width(experts, [*_INPUTS, "hidden_size"]) != shape[-1]


def _width(module: nn.Module, attributes: Sequence[str]) -> int | None:
    return next((value for key in attributes if isinstance(value := getattr(module, key, None), int)), None)
