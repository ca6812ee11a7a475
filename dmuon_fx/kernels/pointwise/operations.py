"""The ATen operations that a generated kernel can hold, each as a Triton expression.

In a kernel every value is float32, or float64 in a reduction's rule, and a bool is 0 or 1.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from inspect import signature

import torch

from .formula import Formula, Op, Value


def _clamp(x: str, min: str | None = None, max: str | None = None) -> str:
    x = x if min is None else f"lib.maximum({x}, {min})"
    return x if max is None else f"lib.minimum({x}, {max})"


def _named(names: str, template: Callable[..., str]) -> dict[str, Callable[..., str]]:
    return dict.fromkeys(names.split(), template)


def _calls(prefix: str, names: Iterable[str]) -> dict[str, Callable[..., str]]:
    return {name: f"{prefix}.{name}({{}})".format for name in names}


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

OPERATIONS: dict[str, Callable[..., str]] = {
    "add": lambda a, b, alpha=None: f"{a} + {alpha} * {b}" if alpha else f"{a} + {b}",
    "sub": lambda a, b, alpha=None: f"{a} - {alpha} * {b}" if alpha else f"{a} - {b}",
    "rsub": lambda a, b, alpha=None: f"{b} - {alpha} * {a}" if alpha else f"{b} - {a}",
    "mul": lambda a, b: f"{a} * {b}",
    "div": lambda a, b: f"{a} / {b}",
    "reciprocal": lambda a: f"1.0 / {a}",
    "neg": lambda a: f"-{a}",
    "addcmul": lambda a, b, c, value=None: f"tl.fma({f'{value} * ' if value else ''}{b}, {c}, {a})",
    "addcdiv": lambda a, b, c, value="1.0": f"{a} + {value} * ({b} / {c})",
    "lerp": lambda a, b, weight: f"lib.lerp({a}, {b}, {weight})",
    "pow": lambda a, b: f"{a} * {a}" if b == "2.0" else f"lib.power({a}, {b})",
    **_calls(
        "tl", ("abs", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "floor", "ceil", "sin", "cos", "erf", "sigmoid")
    ),
    **_calls("lib", ("expm1", "log1p", "tanh", "sign")),
    "sgn": lambda a: f"lib.sign({a})",
    "relu": lambda a: _clamp(a, "0.0"),
    "hardshrink": lambda a, lambd="0.5": f"tl.where(tl.abs({a}) <= {lambd}, 0.0, {a})",
    "maximum": lambda a, b: _clamp(a, min=b),
    "minimum": lambda a, b: _clamp(a, max=b),
    **_named("clamp clamp_min", _clamp),
    "hardtanh": lambda a, min_val="-1.0", max_val="1.0": _clamp(a, min_val, max_val),
    "clamp_max": lambda a, max: _clamp(a, max=max),
    "where": lambda mask, a, b: f"tl.where({mask} != 0, {a}, {b})",
    "masked_fill": lambda a, mask, value: f"tl.where({mask} != 0, {value}, {a})",
    **{name: f"{{}} {symbol} {{}}".format for name, symbol in _COMPARISONS.items()},
    "isnan": lambda a: f"{a} != {a}",
    **_named("logical_and bitwise_and", lambda a, b: f"tl.where({a} != 0, {b}, 0.0)"),
    **_named("logical_or bitwise_or", lambda a, b: f"tl.where({a} != 0, 1.0, {b})"),
    **_named("logical_not bitwise_not", lambda a: f"{a} == 0"),
    **_named("_to_copy clone scalar_tensor", lambda a: a),
    "zeros_like": lambda a: f"tl.zeros_like({a})",
    "ones_like": lambda a: f"tl.zeros_like({a}) + 1.0",
    "full_like": lambda a, value: f"tl.zeros_like({a}) + {value}",
}

_ROUNDINGS = {
    torch.float64: "{}",
    torch.float32: "{}",
    torch.bool: "(({}) != 0).to(tl.float32)",
    torch.float16: "({}).to(tl.float16).to(tl.float32)",
    torch.bfloat16: "({}).to(tl.bfloat16).to(tl.float32)",
}
_IGNORED_KEYWORDS = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})


# Only in a reduction's rule, whose kernel has a block for each matrix.
_IN_RULES: dict[str, Callable[..., str]] = {"matrix_total": lambda a: f"tl.sum(tl.where(span[2], {a}, 0.0))"}


def expression(op: Op, operand: Callable[[Value | float], str]) -> str:
    def spell(arg: Value | float | None) -> str | None:
        return None if arg is None else operand(arg)

    args = [spell(op.args[0]), "2.0"] if op.name == "pow" and op.args[1] == 2 else map(spell, op.args)
    keywords = {name: spell(value) for name, value in _keywords(op).items()}
    return _ROUNDINGS[op.dtype].format((OPERATIONS | _IN_RULES)[op.name](*args, **keywords))


@lru_cache(1024)
def unsupported(formula: Formula, wide: bool = False) -> str | None:
    """What keeps `formula` out of a kernel, if anything. A `wide` kernel has its values in float64."""
    dtypes = {torch.float64, torch.bool} if wide else _ROUNDINGS.keys() - {torch.float64}
    if "captured" in formula.inputs:
        return "a tensor that is not one of its keywords"
    for op in formula.ops:
        if wide and op.name in _IN_RULES:
            continue
        if op.name not in OPERATIONS or op.dtype not in dtypes:
            return op.name if op.dtype in dtypes else f"{op.name} in {op.dtype}"
        keywords = _keywords(op)
        if keywords and not keywords.keys() <= signature(OPERATIONS[op.name]).parameters.keys():
            return f"{op.name} with {', '.join(keywords)}"
    return None


def _keywords(op: Op) -> dict[str, Value | float]:
    return {name: value for name, value in op.kwargs.items() if name not in _IGNORED_KEYWORDS and value is not None}
