"""Takes runs through their rules and matrices, leaf by leaf or in bundles."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...modes import can_read, is_traced
from ...plan.hyper import as_tensor
from ...plan.lines import Lines
from ...plan.matrices import Block
from ...plan.plan import ElementwiseUse, Fusion, MatrixwiseUse, Part, Pass
from ...plan.stages import LeafView
from ...plan.tree import Leaf
from ...polar import Schedule
from ...settings import current_workspace_limit
from ...sharding.exchange import ExchangeWorker
from ...sharding.owners import Exchange
from ..measure import Verdict, judge
from ..step import Step, cast
from .flat import Bundle, bundles_of
from .padding import map_padded, padded_batches

# About how many copies of its input a matrixwise function keeps alive.
_COPIES = 10


class TorchBackend:
    def __init__(self, step: Step) -> None:
        self.step = step
        self._keywords: dict[tuple[int, torch.dtype, torch.device], dict[str, Tensor]] = {}
        self._scales: dict[tuple[object, ...], Tensor] = {}

    def squared_norms(self, leaves: tuple[Leaf, ...]) -> Tensor:
        plan, updates = self.step.plan, list(map(self.step.update_of, leaves))
        zero = torch.zeros((), dtype=torch.float64, device=plan.device)
        squares = [zero] * len(plan.leaves)
        for leaf, update in zip(leaves, updates, strict=True):
            wide = update.double() if update.ndim == 1 else update.double().flatten()
            square = wide.dot(wide)
            squares[leaf.index] = square if leaf.device == plan.device else square.to(plan.device)
        return torch.stack(squares) if squares else zero.new_zeros(0)

    def line_squares(self, lines: tuple[Lines, ...]) -> Tensor:
        return torch.cat([own.squares(self.step.update_of(own.leaf)).to(self.step.plan.device) for own in lines])

    def verdict(self, squares: Tensor | None = None) -> Verdict:
        step = self.step
        # Unless the guard's verdict can be read, the gated gradients are measured again.
        differentiated = step.differentiated and (not step.plan.guarded or can_read(step.plan.device))
        with torch.set_grad_enabled(differentiated and torch.is_grad_enabled()):
            squares = self.squared_norms(step.plan.active) if squares is None else squares
            return judge(step.plan, squares, step.hyper, differentiated)

    def sweep(self, sweep: Pass) -> None:
        step = self.step
        # A compiler fuses better than bundles do, and a bundle has only one gate.
        if is_traced() or step.live is not None or (step.in_place and not step.plain):
            return self._run_each(sweep.fusions)
        bundles, rest = bundles_of(sweep, current_workspace_limit() // _COPIES)
        for bundle in bundles:
            self._run_joined(bundle)
        self._run_each(rest)

    def _run_joined(self, bundle: Bundle) -> None:
        """Takes the first leaf's run with all the leaves' tensors, end to end, in place of its own."""
        step, fusion = self.step, bundle.fusions[0]
        shapes = [fusion.leaf.local_shape for fusion in bundle.fusions]

        def joined(pool: Sequence[Any], places: list[int]) -> Tensor:
            return torch.cat([x if x.ndim == 1 else x.reshape(-1) for x in map(pool.__getitem__, places)])

        def share_out(values: Tensor, pool: list[Any], places: list[int]) -> None:
            parts = values.split_with_sizes(bundle.sizes)
            shaped = [x if len(shape) == 1 else x.view(shape) for x, shape in zip(parts, shapes, strict=True)]
            if step.in_place and pool is not step.updates:
                step.wrote = True
                torch._foreach_copy_([pool[place] for place in places], shaped)
                return
            for place, x in zip(places, shaped, strict=True):
                pool[place] = cast(x, pool[place].dtype) if pool is step.state else x

        counters = {slots[0]: slots for (_, name), slots in bundle.slots.items() if name == "count"}
        moments = {slots[0]: slots for slots in bundle.slots.values() if slots[0] not in counters}
        state = {first: joined(step.state, slots) for first, slots in moments.items()}
        for first, slots in counters.items():
            state[first] = torch.cat([step.state[i].expand(size) for i, size in zip(slots, bundle.sizes, strict=True)])
        index, applies = fusion.leaf.index, fusion.final and step.applies
        reads = applies or (step.params is not None and any(use.reads_param for use in fusion.before))
        params = {index: joined(step.params or (), bundle.indices)} if reads else step.params
        whole: Any = {"updates": {index: joined(step.updates, bundle.indices)}, "state": state, "params": params}
        engine = TorchBackend(replace(step, **whole))
        engine._keywords, engine._scales = self._keywords, self._scales
        engine.finish(fusion, engine.start(fusion))

        name = "params" if applies else "updates"
        share_out(whole[name][index], getattr(step, name), bundle.indices)
        for first, slots in moments.items():
            share_out(state[first], step.state, slots)
        counted = 1 if step.finite is None else step.finite.to(fusion.leaf.device)
        for slot in chain.from_iterable(counters.values()):
            step.add_to(slot, counted)

    def _run_each(self, all_runs: Sequence[Fusion]) -> None:
        for fusion in all_runs:
            if not fusion.matrix:
                self.finish(fusion, self.start(fusion))
        batches = [] if self.step.plain or is_traced() else padded_batches(all_runs)
        for fusions in batches:
            for fusion, result in zip(fusions, map_padded(fusions, list(map(self.start, fusions))), strict=True):
                self.finish(fusion, result)
        padded = {fusion.leaf.index for fusions in batches for fusion in fusions}
        for fusions in _buckets([fusion for fusion in all_runs if fusion.matrix and fusion.leaf.index not in padded]):
            updates = {fusion.leaf.index: self.start(fusion) for fusion in fusions}
            blocks = [(fusion, block) for fusion in fusions if fusion.matrix for block in fusion.matrix.blocks]
            rows = [_rows(updates[fusion.leaf.index], block) for fusion, block in blocks]
            results = dict(map_matrices(blocks, rows.__getitem__, current_workspace_limit()))
            each = len(blocks) // len(fusions)
            for i, fusion in enumerate(fusions):
                self.finish(fusion, _join([results[i * each + j] for j in range(each)]))

    def courier(self, exchange: Exchange) -> ExchangeWorker:
        from .exchange import TorchWorker

        return TorchWorker(self, exchange)

    def start(self, fusion: Fusion) -> Tensor:
        """The update as the run's matrixwise stage gets it."""
        update = cast(self.step.update_of(fusion.leaf), fusion.leaf.work_dtype)
        if fusion.scale:
            position, segment = fusion.scale
            if (key := (fusion.scale, update.dtype, update.device)) not in self._scales:
                self._scales[key] = self.step.scales[position][segment].to(update.device, update.dtype)
            update = update * self._scales[key]
        return self._apply_rules(fusion.before, fusion.leaf, update)

    def finish(self, fusion: Fusion, update: Tensor) -> None:
        """Takes the matrixwise stage's result to the end of the run."""
        step, index = self.step, fusion.leaf.index
        update = self._apply_rules(fusion.after, fusion.leaf, update)
        if fusion.final and step.applies:
            assert step.params is not None
            step.wrote = True
            step.params[index].add_(step.gate(update, leaf=index))
        else:
            step.updates[index] = step.gate(update, leaf=index) if fusion.final else update

    def _apply_rules(self, uses: Sequence[ElementwiseUse], leaf: Leaf, update: Tensor) -> Tensor:
        step, dtype = self.step, leaf.work_dtype
        for use in uses:
            param = cast(step.params[leaf.index], dtype) if step.params is not None and use.reads_param else update
            if step.params is None and use.reads_param:
                continue  # the stage is idle: binding refuses any other
            count = update if use.count_slot is None else step.state[use.count_slot].to(dtype)
            # A rule may return its old state, which a step in place is about to overwrite.
            state = {name: cast(step.state[slot], dtype, step.in_place) for name, slot in use.slots.items()}
            row_scale = use.lines.spread(step.scales[use.position]) if use.lines else None
            results, hyper = [], self._hyper(use, leaf)
            for part in use.parts:
                span = part if len(use.parts) > 1 else None
                view = LeafView(_rows(param, span), count, leaf.shape, leaf.dtype, part.matrix_shape, row_scale)
                sliced = {name: _rows(value, span) for name, value in state.items()}
                results.append(use.stage.rule(_rows(update, span), sliced, view, **hyper, **use.stage.options))
            update = cast(_join([result[0] for result in results]), dtype)
            for name, slot in use.slots.items():
                value = _join([result[1][name] for result in results])
                step.store(slot, value.clone() if not step.in_place and name in use.aliased else value, leaf=leaf.index)
            if use.count_slot is not None:
                step.store(use.count_slot, step.state[use.count_slot] + 1, leaf=leaf.index)
        return update

    def _hyper(self, use: ElementwiseUse, leaf: Leaf) -> dict[str, Tensor]:
        key = (use.position, leaf.work_dtype, leaf.device)
        if key not in self._keywords:
            keywords = use.stage.keywords(self.step.hyper[use.position])
            self._keywords[key] = {name: as_tensor(value, *key[1:]) for name, value in keywords.items()}
        return self._keywords[key]


def _rows(x: Tensor, span: Part | Block | None) -> Tensor:
    """Under torch.func even a view takes time, so all the rows are `x` itself."""
    return x if span is None or span.stop - span.start == len(x) else x[span.start : span.stop]


def _join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _buckets(fusions: Sequence[Fusion]) -> Iterator[list[Fusion]]:
    """Runs whose matrices can be stacked, as many at a time as the workspace limit allows."""
    alike: dict[tuple[object, ...], list[Fusion]] = {}
    for fusion in fusions:
        assert fusion.matrix
        alike.setdefault(
            (fusion.matrix.position, fusion.matrix.blocks, fusion.leaf.work_dtype, fusion.leaf.device), []
        ).append(fusion)
    for group in alike.values():
        leaf = group[0].leaf
        size = max(1, current_workspace_limit() // (_COPIES * leaf.local_shape.numel() * leaf.work_dtype.itemsize))
        yield from (group[i : i + size] for i in range(0, len(group), size))


def map_matrices(
    blocks: Sequence[tuple[Fusion, Block]], values_of: Callable[[int], Tensor], limit: int
) -> Iterator[tuple[int, Tensor]]:
    """Each block's place in `blocks` and its matrixwise result. Like matrices go in batches that fit `limit` bytes."""
    alike: dict[tuple[object, ...], list[tuple[int, Leaf, MatrixwiseUse, Block]]] = {}
    for i, (fusion, block) in enumerate(blocks):
        assert fusion.matrix
        kind = (fusion.matrix.position, block.count, block.rows, block.cols, fusion.leaf.work_dtype, fusion.leaf.device)
        alike.setdefault(kind, []).append((i, fusion.leaf, fusion.matrix, block))
    for group in alike.values():
        _, first, use, like = group[0]
        stage = use.stage
        size = max(1, limit // (_COPIES * like.count * like.rows * like.cols * first.work_dtype.itemsize))
        for bucket in (group[i : i + size] for i in range(0, len(group), size)):
            parts = [use.view.read(values_of(i), block) for i, _, use, block in bucket]
            # A user's function gets a copy, which it may write into.
            batch = _join(parts) if isinstance(stage.identity, Schedule) else torch.cat(parts)
            del parts
            output = stage.checked(stage.fn(batch), batch, first.path).to(batch.dtype)
            outputs = output.split(like.count) if len(bucket) > 1 else [output]
            for (i, leaf, use, block), matrices in zip(bucket, outputs, strict=True):
                yield i, use.view.write(matrices, torch.Size((block.stop - block.start, *leaf.shape[1:])))
