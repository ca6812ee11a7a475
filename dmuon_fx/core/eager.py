"""The engine that runs a plan as torch operations: on the CPU, and under torch.func, autograd or tracing."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .exchange import Courier
from .hyper import as_tensor
from .matrices import Slab
from .plan import ElementwiseUse, Exchange, MatrixwiseUse, Run, Sweep
from .settings import current_workspace_limit
from .stages import LeafView
from .step import Step
from .tree import Leaf

# About how many copies of its input a matrixwise function keeps alive.
_COPIES = 10


class EagerEngine:
    def __init__(self, step: Step) -> None:
        self.step = step
        self._keywords: dict[tuple[int, torch.dtype, torch.device], dict[str, Tensor]] = {}

    def squared_norms(self, leaves: tuple[Leaf, ...]) -> Tensor:
        plan = self.step.plan
        zero = torch.zeros((), dtype=torch.float64, device=plan.device)
        squares = [zero] * len(plan.leaves)
        for leaf in leaves:
            wide = self.step.update_of(leaf).double().flatten()
            squares[leaf.index] = (wide @ wide).to(plan.device)
        return torch.stack(squares) if squares else zero.new_zeros(0)

    def sweep(self, sweep: Sweep) -> None:
        for run in sweep.runs:
            if not run.matrix:
                self.finish(run, self.start(run))
        for runs in _buckets([run for run in sweep.runs if run.matrix]):
            updates = {run.leaf.index: self.start(run) for run in runs}
            slabs = [(run, slab) for run in runs if run.matrix for slab in run.matrix.slabs]
            rows = [updates[run.leaf.index][slab.start : slab.stop] for run, slab in slabs]
            results = dict(map_matrices(slabs, rows.__getitem__, current_workspace_limit()))
            each = len(slabs) // len(runs)
            for i, run in enumerate(runs):
                self.finish(run, _join([results[i * each + j] for j in range(each)]))

    def courier(self, exchange: Exchange) -> Courier:
        from .eager_courier import EagerCourier

        return EagerCourier(self, exchange)

    def start(self, run: Run) -> Tensor:
        """The update as the run's matrixwise stage gets it."""
        update = self.step.update_of(run.leaf).to(run.leaf.work_dtype)
        if run.scale:
            position, segment = run.scale
            update = update * self.step.scales[position][segment].to(update.device, update.dtype)
        return self._apply_rules(run.before, run.leaf, update)

    def finish(self, run: Run, update: Tensor) -> None:
        """Takes the matrixwise stage's result to the end of the run."""
        step, index = self.step, run.leaf.index
        update = self._apply_rules(run.after, run.leaf, update)
        if run.final and step.in_place:
            assert step.params is not None
            step.wrote = True
            step.params[index].add_(step.gate(update, 0.0, index))
        else:
            step.updates[index] = step.gate(update, 0.0, index) if run.final else update

    def _apply_rules(self, uses: Sequence[ElementwiseUse], leaf: Leaf, update: Tensor) -> Tensor:
        step, dtype = self.step, leaf.work_dtype
        for use in uses:
            param = step.params[leaf.index].to(dtype) if step.params is not None and use.reads_param else update
            if step.params is None and use.reads_param:
                continue  # the stage is idle: binding refuses any other
            count = update if use.count_slot is None else step.state[use.count_slot].to(dtype)
            # A rule may return its old state, which a step in place is about to overwrite.
            state = {name: step.state[slot].to(dtype, copy=step.in_place) for name, slot in use.slots.items()}
            results = []
            for part in use.parts:
                rows = slice(part.start, part.stop) if len(use.parts) > 1 else ...
                view = LeafView(param[rows], count, leaf.shape, leaf.dtype, part.matrix_shape)
                sliced = {name: value[rows] for name, value in state.items()}
                results.append(
                    use.stage.rule(update[rows], sliced, view, **self._hyper(use, leaf), **use.stage.options)
                )
            update = _join([result[0] for result in results]).to(dtype)
            for name, slot in use.slots.items():
                value = _join([result[1][name] for result in results])
                step.store(slot, value.clone() if not step.in_place and use.aliases(name) else value, leaf=leaf.index)
            if use.count_slot is not None:
                step.store(use.count_slot, step.state[use.count_slot] + 1, leaf=leaf.index)
        return update

    def _hyper(self, use: ElementwiseUse, leaf: Leaf) -> dict[str, Tensor]:
        key = (use.position, leaf.work_dtype, leaf.device)
        if key not in self._keywords:
            keywords = use.stage.keywords(self.step.hyper[use.position])
            self._keywords[key] = {name: as_tensor(value, *key[1:]) for name, value in keywords.items()}
        return self._keywords[key]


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
            batch = torch.cat([use.reading.read(values_of(i), slab) for i, _, use, slab in bucket])
            output = stage.checked(stage.fn(batch), batch, first.path).to(batch.dtype)
            for (i, leaf, use, slab), matrices in zip(bucket, output.split(like.count), strict=True):
                yield i, use.reading.write(matrices, torch.Size((slab.stop - slab.start, *leaf.shape[1:])))
