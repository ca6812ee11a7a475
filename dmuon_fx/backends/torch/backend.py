"""Takes fusion groups through their rules and matrices, leaf by leaf or in flat buckets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...modes import is_traced
from ...plan.matrices import Block
from ...plan.plan import ElementwiseUse, Fusion, Part, Pass, Phase, Read
from ...plan.stages import LeafView
from ...plan.tree import Leaf
from ...settings import current_workspace_limit
from ...sharding.exchange import ExchangeWorker
from ...sharding.owners import Exchange
from ...sharding.rounds import Rounds
from ..matrixwise import map_matrices, stackable, use_of
from ..reduce import run_reductions
from ..step import NewState, Step, cast, moved, sums_dtype
from .batches import batch_shape, map_padded, padded_batches, same_short_sides, small_stacks, tensor_core_batches
from .exchange import TorchWorker
from .flat import FlatBucket, flat_buckets, in_slices
from .tensor_cores import orthogonalize_on_tensor_cores

_Sums = dict[tuple[int, int], Tensor]
"""By a term's row and a leaf's first entry."""


class TorchBackend:
    def __init__(self, step: Step, has_kernels: bool = True) -> None:
        """Without `has_kernels`, a schedule's function is known to be torch operations too."""
        self.step, self._has_kernels = step, has_kernels
        self._coefficients: dict[tuple[object, ...], Tensor] = {}
        self._riding: dict[int, _Sums] = {}

    def phases(self) -> Sequence[Phase]:
        return self.step.plan.phases

    def run_read(self, read: Read) -> list[NewState]:
        return run_reductions(self.step, read, self.step.attempt(self.sums, read))

    def sums(self, read: Read) -> Tensor:
        sums: _Sums = {}
        norms: dict[torch.device, list[Fusion]] = {}
        for fusion in read.fusions:
            if fusion.is_norm and read.over_leaves:
                norms.setdefault(fusion.leaf.device, []).append(fusion)
            else:
                self._apply_rules(fusion.before, fusion.leaf, self._input_of(fusion), sums)
        for own in norms.values():
            squares = self._squared_norms([self.step.update_of(fusion.leaf) for fusion in own])
            places = [(row, x.before[0].first) for x in own for row in x.before[0].terms.values()]
            if read.shape == (1, len(own)) and places == [(0, i) for i in range(len(own))]:
                return moved(squares, self.step.plan.device)[None]
            sums |= zip(places, squares.split(1), strict=True)
        return self._joined_sums(sums, read)

    def _squared_norms(self, tensors: list[Tensor]) -> Tensor:
        """Of tensors on one device, in as few operations as the step allows. A GPU's norm makes no wide copy."""
        wide, on_gpu = sums_dtype(tensors[0].device), tensors[0].is_cuda
        if self.step.plain and on_gpu:
            return torch.stack(torch._foreach_norm(tensors, 2, dtype=wide)).square()
        if not self.step.differentiated and on_gpu:
            return torch.stack([torch.linalg.vector_norm(x, dtype=wide) for x in tensors]).square()
        # A norm has no second derivative at zero.
        return torch.stack([(y := cast(x, wide)).mul(y).sum() for x in tensors])

    def _joined_sums(self, sums: _Sums, read: Read) -> Tensor:
        device, parts, end = self.step.plan.device, [], 0
        for (row, first), value in (*sorted(sums.items()), ((read.shape[0], 0), None)):
            if gap := row * read.shape[1] + first - end:
                parts.append(torch.zeros(gap, dtype=sums_dtype(device), device=device))
            if value is not None:
                parts.append(moved(value, device))
                end += gap + len(value)
        return torch.cat(parts).view(read.shape)

    def hand_over_sums(self) -> None:
        """Leaves in the step what the passes so far have summed on their way."""
        while self._riding:
            position, sums = self._riding.popitem()
            self.step.add_sums(position, self._joined_sums(sums, self.step.plan.riding[position]))

    def run_pass(self, phase: Pass) -> None:
        step, buckets, rest = self.step, list[FlatBucket](), phase.fusions
        if not is_traced() and (step.plain or not step.in_place):  # a compiler fuses better than flat buckets do
            buckets, rest = flat_buckets(phase, current_workspace_limit())
        # The large leaves come first, so that the device works while the host goes through the small ones.
        self._run_each([fusion for fusion in rest if fusion.leaf.index not in step.absent])
        for bucket in buckets:
            if step.absent and not step.absent.isdisjoint(bucket.indices):
                bucket = FlatBucket(tuple(x for x in bucket.fusions if x.leaf.index not in step.absent))
            if bucket.fusions:
                self._run_flat(bucket)
        self.hand_over_sums()

    def _run_flat(self, bucket: FlatBucket) -> None:
        """Takes the first leaf's group with all the leaves' tensors, end to end, in place of its own."""
        step, fusion = self.step, bucket.fusions[0]
        shapes = [fusion.leaf.local_shape for fusion in bucket.fusions]

        def joined(pool: Sequence[Any], places: list[int]) -> Tensor:
            return torch.cat([x if x.ndim == 1 else x.reshape(-1) for x in map(pool.__getitem__, places)])

        def share_out(values: Tensor, pool: list[Any], places: list[int]) -> None:
            parts = values.split_with_sizes(bucket.sizes)
            shaped = [x if len(shape) == 1 else x.view(shape) for x, shape in zip(parts, shapes, strict=True)]
            if step.in_place and pool is not step.updates:
                step.wrote = True
                torch._foreach_copy_([pool[place] for place in places], shaped)
                return
            for place, x in zip(places, shaped, strict=True):
                pool[place] = cast(x, pool[place].dtype) if pool is step.state else x

        counters = {slots[0]: slots for (_, name), slots in bucket.slots.items() if name == "count"}
        moments = {slots[0]: slots for slots in bucket.slots.values() if slots[0] not in counters}
        state = {first: joined(step.state, slots) for first, slots in moments.items()}
        for first, slots in counters.items():
            state[first] = torch.cat([step.state[i].expand(size) for i, size in zip(slots, bucket.sizes, strict=True)])
        index, applies = fusion.leaf.index, fusion.final and step.applies
        reads = applies or (step.params is not None and any(use.reads_param for use in fusion.before))
        params = {index: joined(step.params or (), bucket.indices)} if reads else step.params
        whole: Any = {"updates": {index: joined(step.updates, bucket.indices)}, "state": state, "params": params}
        self._on(replace(step, **whole))._run_elementwise(fusion)

        name = "params" if applies else "updates"
        share_out(whole[name][index], getattr(step, name), bucket.indices)
        for first, slots in moments.items():
            share_out(state[first], step.state, slots)
        step.count([slot for slots in counters.values() for slot in slots])

    def _on(self, step: Step) -> "TorchBackend":
        """For the same step, with other tensors in the place of some leaves'."""
        backend = TorchBackend(step, self._has_kernels)
        backend._coefficients = self._coefficients
        return backend

    def _run_each(self, all_fusions: Sequence[Fusion]) -> None:
        limit = current_workspace_limit()
        for fusion in all_fusions:
            if not fusion.matrix:
                for step in in_slices(self.step, fusion, limit):
                    (self if step is self.step else self._on(step))._run_elementwise(fusion)
        if self.step.plain and not self._has_kernels:
            batches, all_fusions = tensor_core_batches(all_fusions, limit)
            for fusions in batches:
                self._run_on_tensor_cores(fusions, limit)
        if self.step.plain:
            batches = same_short_sides(all_fusions, limit)
        else:
            batches = [] if is_traced() else padded_batches(all_fusions)
        for fusions in batches:
            self._run_padded(fusions)
        padded = {fusion.leaf.index for fusions in batches for fusion in fusions}
        for fusions in stackable([x for x in all_fusions if x.matrix and x.leaf.index not in padded], limit):
            self._run_stacked(fusions, limit)

    def _run_on_tensor_cores(self, fusions: Sequence[Fusion], limit: int) -> None:
        """A scaling that follows the polar factor goes into its last product."""
        schedule, device = use_of(fusions[0]).stage.schedule, fusions[0].leaf.device
        assert schedule
        stacks = small_stacks(fusions, [self._factor(x.after[0]) if x.after else None for x in fusions], limit)
        shapes = [batch_shape(*stack) for stack, _ in stacks]
        inputs = (_join(list(map(self._matrices_of, stack))) for stack, _ in stacks)
        results = orthogonalize_on_tensor_cores(shapes, inputs, schedule, device)
        for (stack, factor), result in zip(stacks, results, strict=True):
            for x, matrices in zip(stack, result(factor or 1.0).chunk(len(stack)), strict=True):
                self._end(x, x.after[1:] if factor else x.after, use_of(x).view.write(matrices, x.leaf.local_shape))

    def _matrices_of(self, fusion: Fusion) -> Tensor:
        return use_of(fusion).view.read(self.start(fusion), use_of(fusion).blocks[0])

    def _run_padded(self, fusions: Sequence[Fusion]) -> None:
        for fusion, result in zip(fusions, map_padded(fusions, list(map(self.start, fusions))), strict=True):
            self.finish(fusion, result)

    def _run_stacked(self, fusions: Sequence[Fusion], limit: int) -> None:
        updates = {fusion.leaf.index: self.start(fusion) for fusion in fusions}
        blocks = [(fusion, block) for fusion in fusions if fusion.matrix for block in fusion.matrix.blocks]
        rows = {i: _rows(updates[fusion.leaf.index], block) for i, (fusion, block) in enumerate(blocks)}
        del updates  # each is freed once it is in its batch
        results, each = dict(map_matrices(self.step, blocks, rows.pop, limit)), len(blocks) // len(fusions)
        for i, fusion in enumerate(fusions):
            self.finish(fusion, _join([results[i * each + j] for j in range(each)]))

    def worker(self, exchange: Exchange, rounds: Rounds) -> ExchangeWorker:
        return TorchWorker(self, exchange, rounds)

    def start(self, fusion: Fusion) -> Tensor:
        """The update as the group's matrixwise stage gets it."""
        return self._apply_rules(
            fusion.before, fusion.leaf, cast(self.step.update_of(fusion.leaf), fusion.leaf.work_dtype)
        )

    def _input_of(self, fusion: Fusion) -> Tensor:
        """Terms widen what they get, so a read of the gradient itself needs no copy in the work dtype."""
        update = self.step.update_of(fusion.leaf)
        return update if fusion.before[0].terms else cast(update, fusion.leaf.work_dtype)

    def finish(self, fusion: Fusion, update: Tensor) -> None:
        """Takes the matrixwise stage's result to the end of the group."""
        self._end(fusion, fusion.after, update)

    def _run_elementwise(self, fusion: Fusion) -> None:
        self._end(fusion, fusion.before, cast(self.step.update_of(fusion.leaf), fusion.leaf.work_dtype))

    def _end(self, fusion: Fusion, uses: Sequence[ElementwiseUse], update: Tensor) -> None:
        """Runs the group's last rules. A scaling at their end, as by the learning rate, goes into the addition."""
        step, index = self.step, fusion.leaf.index
        if index in step.absent:
            return
        if fusion.final and step.applies:
            assert step.params is not None
            # The CPU is the reference, and so rounds alike whether the rate is a number or a tensor.
            factor = self._factor(uses[-1]) if uses and not update.is_cpu else None
            update = self._apply_rules(uses[:-1] if factor else uses, fusion.leaf, update)
            step.wrote = True
            step.params[index].add_(step.unless_skipped(update), alpha=factor or 1)
        else:
            update = self._apply_rules(uses, fusion.leaf, update)
            step.updates[index] = step.unless_skipped(update) if fusion.final else update

    def _factor(self, use: ElementwiseUse) -> float | None:
        """What a rule multiplies the update by, if it does no more and the host knows the number."""
        if not (self.step.plain and len(use.parts) == 1 and (scaling := use.parts[0].formula.scaling)):
            return None
        keywords = {f"hyper.{k}": x for k, x in use.stage.keywords(self.step.hyper[use.position]).items()}
        numbers: list[Any] = [scaling[0], *map(keywords.get, scaling[1])]
        return math.prod(numbers) if all(isinstance(x, float) for x in numbers) else None

    def _apply_rules(
        self, uses: Sequence[ElementwiseUse], leaf: Leaf, update: Tensor, read: _Sums | None = None
    ) -> Tensor:
        """For a `read`, it stores nothing."""
        step, dtype = self.step, leaf.work_dtype
        for use in uses:
            if step.params is None and use.reads_param:
                continue  # the stage is idle: binding refuses any other
            param = step.params[leaf.index] if step.params is not None and use.reads_param else None
            if use.terms:
                self._add_sums(
                    use, leaf, update, param, self._riding.setdefault(use.position, {}) if read is None else read
                )
                continue
            if factor := self._factor(use):  # a number is quicker to multiply by than a tensor on the device
                update = update if factor == 1 else update * factor
                continue
            param = update if param is None else cast(param, dtype)
            count = update if use.count_slot is None else step.state[use.count_slot].to(dtype)
            # A rule may return its old state, which a step in place is about to overwrite.
            copies = step.in_place and use.returns_state
            state = {name: cast(step.state[slot], dtype, copies) for name, slot in use.slots.items()}
            keywords = step.keywords(use.position, use.stage.keywords(step.hyper[use.position]), dtype, leaf.device)
            keywords |= {name: self._coefficient(use, name, leaf) for name in use.coefficients}
            results = []
            for part in use.parts:
                span = part if len(use.parts) > 1 else None
                view = LeafView(_rows(param, span), count, leaf.shape, leaf.dtype, part.matrix_shape, not step.plain)
                sliced = {name: _rows(value, span) for name, value in state.items()}
                results.append(use.stage.rule(_rows(update, span), sliced, view, **keywords, **use.stage.options))
            update = cast(_join([result[0] for result in results]), dtype)
            for name, slot in use.slots.items() if read is None else ():
                value = _join([result[1][name] for result in results])
                step.store(slot, value.clone() if not step.in_place and name in use.aliased else value)
            if use.count_slot is not None and read is None and leaf.index not in step.absent:
                step.count([use.count_slot])
        return update

    def _coefficient(self, use: ElementwiseUse, name: str, leaf: Leaf) -> Tensor:
        values = self.step.coefficients[use.position][name]
        if use.entries:
            return use.entries.spread(values[use.first :][: use.entries.size].to(leaf.device, leaf.work_dtype))
        if (key := (id(values), use.first, leaf.work_dtype, leaf.device)) not in self._coefficients:
            self._coefficients[key] = values[use.first].to(leaf.device, leaf.work_dtype)
            self._coefficients[id(values),] = values  # so that its id stays its own
        return self._coefficients[key]

    def _add_sums(self, use: ElementwiseUse, leaf: Leaf, update: Tensor, param: Tensor | None, sums: _Sums) -> None:
        """Terms are computed in the sums' dtype, where a square of a large finite value is finite."""
        wide = sums_dtype(leaf.device)
        if use.is_norm and self.step.plain:
            values = dict.fromkeys(use.terms, self._squared_norms([update]))
        else:
            update = cast(update, wide)
            view = LeafView(update if param is None else cast(param, wide), update, leaf.shape, leaf.dtype)
            terms = {name: cast(x, wide) for name, x in use.stage.rule(update, {}, view)[1].items()}
            values = {name: use.entries.sum(x) if use.entries else x.sum().view(1) for name, x in terms.items()}
        for name, row in use.terms.items():
            key = (row, use.first)
            sums[key] = sums[key] + moved(values[name], sums[key].device) if key in sums else values[name]


def _rows(x: Tensor, span: Part | Block | None) -> Tensor:
    """Under torch.func even a view takes time, so all the rows are `x` itself."""
    return x if span is None or span.stop - span.start == len(x) else x[span.start : span.stop]


def _join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
