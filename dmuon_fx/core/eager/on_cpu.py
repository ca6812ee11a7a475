"""The torch engine on plain CPU tensors, where memory traffic and Python bound a step, and values can be read."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors as flattened
from torch._utils import _unflatten_dense_tensors as shaped_like

from ..plan import ElementwiseUse, Run
from ..step import Step
from ..tree import Leaf
from .bundles import Bundle
from .sliced import PassBuilder, SlicedPass

_UPDATE, _PARAM, _SCALE = "update", "param", "scale"

# A float32 norm is summed in rows this short, so that its rounding does not add up.
_ROW = 1 << 11
# Below this, float32 squares may have underflowed.
_LEAST_SQUARE = 1e-20


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """In float64, but by way of float32 wherever that neither overflows nor underflows."""
    squares = np.zeros(len(tensors))
    short = {i: x for i, x in enumerate(tensors) if x.numel() <= _ROW and x.dtype != torch.float64}
    if short:
        norms = torch.stack(torch._foreach_norm([*short.values()], 2, torch.float32))
        squares[list(short)] = norms.double().square().numpy()
    for i, x in enumerate(tensors):
        if i not in short and x.dtype != torch.float64:
            squares[i] = _sum_of_squares(x.reshape(-1))
    for i in map(int, np.flatnonzero(~((squares > _LEAST_SQUARE) & (squares < np.inf)))):
        squares[i] = sum((x @ x).item() for x in map(Tensor.double, tensors[i].reshape(-1).split(_ROW * 32)))
    return torch.from_numpy(squares)


def _sum_of_squares(x: Tensor) -> float:
    whole = x.numel() // _ROW * _ROW
    rows = x[:whole].view(-1, _ROW)
    # Another dtype is converted first, so it goes in blocks that stay in the cache.
    blocks = [rows] if x.dtype == torch.float32 else list(rows.split(32 * torch.get_num_threads()))
    blocks += [x[None, whole:]] if whole < x.numel() else []
    norms = torch.cat([torch.linalg.vector_norm(block, dim=1, dtype=torch.float32) for block in blocks]).double()
    return (norms @ norms).item()


class BundleRunner:
    """Takes bundles through their runs, in a step that is known to count for them."""

    def __init__(self, step: Step, keywords: Callable[[ElementwiseUse, Leaf], Mapping[str, Tensor]]) -> None:
        self.step, self.keywords = step, keywords
        self._bound: dict[Hashable, list[Any]] = {}

    def run(self, bundle: Bundle) -> None:
        step, run = self.step, bundle.runs[0]
        counters = {key: [step.state[i] for i in slots] for key, slots in bundle.slots.items() if key[1] == "count"}
        counts = {key: set(torch.stack(tensors).tolist()) for key, tensors in counters.items()}
        if any(len(values) > 1 for values in counts.values()):  # some leaf has missed a step
            for single in bundle.singles:
                self.run(single)
            return
        count = tuple((key, values.pop()) for key, values in counts.items())
        update = flattened([step.updates[i] for i in bundle.indices])
        if run.matrix:
            slab, stage = run.matrix.slabs[0], run.matrix.stage
            batch = self._pass(bundle, update, count, first=True, last=False).view(-1, slab.rows, slab.cols)
            update = stage.checked(stage.fn(batch), batch, run.leaf.path).reshape(-1)
        self._pass(bundle, update, count, first=not run.matrix, last=True)
        for key, tensors in counters.items():
            if step.in_place:
                torch._foreach_add_(tensors, 1)
            else:
                _replace(step.state, bundle.slots[key], (torch.stack(tensors) + 1).unbind())

    def _pass(self, bundle: Bundle, update: Tensor, count: tuple[Any, ...], first: bool, last: bool) -> Tensor:
        """The `first` pass of a run has its scale and `before`; the `last` delivers the result. Returns the update."""
        step, run = self.step, bundle.runs[0]
        uses = [use for use in (run.before if first else run.after) if step.params is not None or not use.reads_param]
        applies = last and run.final and step.in_place
        if (kind := (first, applies, step.params is None)) not in bundle.passes:
            bundle.passes[kind] = _build(run, uses, bool(first and run.scale), applies)
        program = bundle.passes[kind]
        if (program, count) not in self._bound:
            self._bound[program, count] = program.bind(self._scalars(run, uses, dict(count)))

        leaves = {name: self._tensors(bundle, name) for name in program.arrays if name != _UPDATE}
        arrays = {name: flattened(tensors) for name, tensors in leaves.items()} | {_UPDATE: update}
        stored = [name for name in program.outputs if name != _UPDATE]
        outputs = {name: arrays[name] if step.in_place else torch.empty_like(arrays[name]) for name in stored}
        if not applies:
            update = outputs[_UPDATE] = torch.empty_like(update, dtype=run.leaf.work_dtype)
        step.wrote |= step.in_place and bool(stored)
        program.run(self._bound[program, count], arrays, outputs)

        for name in stored:
            self._deliver(bundle, name, outputs[name], leaves[name])
        if last and not applies:
            _replace(step.updates, bundle.indices, _like(update, self._tensors(bundle, _UPDATE), update.dtype))
        return update

    def _scalars(self, run: Run, uses: Sequence[ElementwiseUse], counts: dict[Hashable, int]) -> dict[Hashable, Tensor]:
        dtype = run.leaf.work_dtype
        scalars = {key: torch.tensor(count, dtype=dtype, device="cpu") for key, count in counts.items()}
        for use in uses:
            scalars |= {(use.position, f"hyper.{name}"): x for name, x in self.keywords(use, run.leaf).items()}
        if run.scale:
            scalars[_SCALE] = self.step.scales[run.scale[0]][run.scale[1]].to("cpu", dtype)
        return scalars

    def _tensors(self, bundle: Bundle, name: Any) -> list[Tensor]:
        if name in bundle.slots:
            return [self.step.state[slot] for slot in bundle.slots[name]]
        pool: Any = self.step.params if name == _PARAM else self.step.updates
        return [pool[i] for i in bundle.indices]

    def _deliver(self, bundle: Bundle, name: Any, output: Tensor, old: list[Tensor]) -> None:
        if not self.step.in_place:
            _replace(self.step.state, bundle.slots[name], _like(output, old))
        elif len(old) > 1 or not old[0].is_contiguous():  # the pass wrote into a copy
            torch._foreach_copy_(old, shaped_like(output, old))


def _replace(pool: list[Any], places: list[int], values: Sequence[Tensor]) -> None:
    for place, value in zip(places, values, strict=True):
        pool[place] = value


def _like(flat: Tensor, old: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    """`flat`'s values with the shapes and memory formats of `old`, and by default their dtypes."""
    return [
        x if like.is_contiguous() and (dtype or like.dtype) == x.dtype else torch.empty_like(like, dtype=dtype).copy_(x)
        for x, like in zip(shaped_like(flat, old), old, strict=True)
    ]


def _build(run: Run, uses: Sequence[ElementwiseUse], scaled: bool, applies: bool) -> SlicedPass:
    builder = PassBuilder(run.leaf.work_dtype)
    update = builder.array(_UPDATE)
    if scaled:
        update = builder.op("mul", update, builder.scalar(_SCALE))
    for use in uses:
        formula, at = use.parts[0].formula, use.position
        inputs = {_UPDATE: update} | {f"state.{name}": builder.array((at, name)) for name in use.slots}
        for name in sorted(formula.inputs - inputs.keys()):
            inputs[name] = builder.array(_PARAM) if name == _PARAM else builder.scalar((at, name))
        outputs = builder.inline(formula, inputs)
        builder.outputs |= {(at, name): outputs[f"state.{name}"] for name in use.slots}
        update = outputs[_UPDATE]
    if applies:
        builder.outputs[_PARAM] = builder.op("add", builder.array(_PARAM), update)
    else:
        builder.outputs[_UPDATE] = update
    return SlicedPass(builder)
