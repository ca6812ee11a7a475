"""Takes runs through their rules and matrices, leaf by leaf or in bundles."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...kernels.schedules import Schedule
from ..hyper import as_tensor
from ..lines import Lines
from ..matrices import Slab
from ..measure import Verdict, judge
from ..modes import can_read, is_traced
from ..plan import ElementwiseUse, Exchange, MatrixwiseUse, Part, Run, Sweep
from ..settings import current_workspace_limit
from ..sharded.exchange import Courier
from ..stages import LeafView
from ..step import Step, cast
from ..tree import Leaf
from .bundles import Bundle, bundles_of
from .padding import map_padded, padded_batches

# About how many copies of its input a matrixwise function keeps alive.
_COPIES = 10


class EagerEngine:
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

    def sweep(self, sweep: Sweep) -> None:
        step = self.step
        # A compiler fuses better than bundles do, and a bundle has only one gate.
        if is_traced() or step.live is not None or (step.in_place and not step.plain):
            return self._run_each(sweep.runs)
        bundles, rest = bundles_of(sweep, current_workspace_limit() // _COPIES)
        for bundle in bundles:
            self._run_joined(bundle)
        self._run_each(rest)

    def _run_joined(self, bundle: Bundle) -> None:
        """Takes the first leaf's run with all the leaves' tensors, end to end, in place of its own."""
        step, run = self.step, bundle.runs[0]
        shapes = [run.leaf.local_shape for run in bundle.runs]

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
        index, applies = run.leaf.index, run.final and step.applies
        reads = applies or (step.params is not None and any(use.reads_param for use in run.before))
        params = {index: joined(step.params or (), bundle.indices)} if reads else step.params
        whole: Any = {"updates": {index: joined(step.updates, bundle.indices)}, "state": state, "params": params}
        engine = EagerEngine(replace(step, **whole))
        engine._keywords, engine._scales = self._keywords, self._scales
        engine.finish(run, engine.start(run))

        name = "params" if applies else "updates"
        share_out(whole[name][index], getattr(step, name), bundle.indices)
        for first, slots in moments.items():
            share_out(state[first], step.state, slots)
        counted = 1 if step.finite is None else step.finite.to(run.leaf.device)
        for slot in chain.from_iterable(counters.values()):
            step.add_to(slot, counted)

    def _run_each(self, all_runs: Sequence[Run]) -> None:
        for run in all_runs:
            if not run.matrix:
                self.finish(run, self.start(run))
        batches = [] if self.step.plain or is_traced() else padded_batches(all_runs)
        for runs in batches:
            for run, result in zip(runs, map_padded(runs, list(map(self.start, runs))), strict=True):
                self.finish(run, result)
        padded = {run.leaf.index for runs in batches for run in runs}
        for runs in _buckets([run for run in all_runs if run.matrix and run.leaf.index not in padded]):
            updates = {run.leaf.index: self.start(run) for run in runs}
            slabs = [(run, slab) for run in runs if run.matrix for slab in run.matrix.slabs]
            rows = [_rows(updates[run.leaf.index], slab) for run, slab in slabs]
            results = dict(map_matrices(slabs, rows.__getitem__, current_workspace_limit()))
            each = len(slabs) // len(runs)
            for i, run in enumerate(runs):
                self.finish(run, _join([results[i * each + j] for j in range(each)]))

    def courier(self, exchange: Exchange) -> Courier:
        from .courier import EagerCourier

        return EagerCourier(self, exchange)

    def start(self, run: Run) -> Tensor:
        """The update as the run's matrixwise stage gets it."""
        update = cast(self.step.update_of(run.leaf), run.leaf.work_dtype)
        if run.scale:
            position, segment = run.scale
            if (key := (run.scale, update.dtype, update.device)) not in self._scales:
                self._scales[key] = self.step.scales[position][segment].to(update.device, update.dtype)
            update = update * self._scales[key]
        return self._apply_rules(run.before, run.leaf, update)

    def finish(self, run: Run, update: Tensor) -> None:
        """Takes the matrixwise stage's result to the end of the run."""
        step, index = self.step, run.leaf.index
        update = self._apply_rules(run.after, run.leaf, update)
        if run.final and step.applies:
            assert step.params is not None
            step.wrote = True
            step.params[index].add_(step.gate(update, leaf=index))
        else:
            step.updates[index] = step.gate(update, leaf=index) if run.final else update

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


def _rows(x: Tensor, span: Part | Slab | None) -> Tensor:
    """Under torch.func even a view takes time, so all the rows are `x` itself."""
    return x if span is None or span.stop - span.start == len(x) else x[span.start : span.stop]


def _join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _buckets(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Runs whose matrices can be stacked, as many at a time as the workspace limit allows."""
    alike: dict[tuple[object, ...], list[Run]] = {}
    for run in runs:
        assert run.matrix
        alike.setdefault((run.matrix.position, run.matrix.slabs, run.leaf.work_dtype, run.leaf.device), []).append(run)
    for group in alike.values():
        leaf = group[0].leaf
        size = max(1, current_workspace_limit() // (_COPIES * leaf.local_shape.numel() * leaf.work_dtype.itemsize))
        yield from (group[i : i + size] for i in range(0, len(group), size))


def map_matrices(
    slabs: Sequence[tuple[Run, Slab]], values_of: Callable[[int], Tensor], limit: int
) -> Iterator[tuple[int, Tensor]]:
    """Each slab's place in `slabs` and its matrixwise result. Like matrices go in batches that fit `limit` bytes."""
    alike: dict[tuple[object, ...], list[tuple[int, Leaf, MatrixwiseUse, Slab]]] = {}
    for i, (run, slab) in enumerate(slabs):
        assert run.matrix
        kind = (run.matrix.position, slab.count, slab.rows, slab.cols, run.leaf.work_dtype, run.leaf.device)
        alike.setdefault(kind, []).append((i, run.leaf, run.matrix, slab))
    for group in alike.values():
        _, first, use, like = group[0]
        stage = use.stage
        size = max(1, limit // (_COPIES * like.count * like.rows * like.cols * first.work_dtype.itemsize))
        for bucket in (group[i : i + size] for i in range(0, len(group), size)):
            parts = [use.reading.read(values_of(i), slab) for i, _, use, slab in bucket]
            # A user's function gets a copy, which it may write into.
            batch = _join(parts) if isinstance(stage.identity, Schedule) else torch.cat(parts)
            del parts
            output = stage.checked(stage.fn(batch), batch, first.path).to(batch.dtype)
            outputs = output.split(like.count) if len(bucket) > 1 else [output]
            for (i, leaf, use, slab), matrices in zip(bucket, outputs, strict=True):
                yield i, use.reading.write(matrices, torch.Size((slab.stop - slab.start, *leaf.shape[1:])))
