"""Takes a read's sums across the ranks and through the reductions' rules. Every rank runs a rule on all its sums."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor

from ..modes import constant
from ..plan.plan import Family, Read, Reduce
from ..plan.stages import SKIP, Sums, Tensors
from ..sharding.group import all_reduce_, all_reduce_max_
from ..sharding.pipeline import Pipeline
from .step import NewState, Step, cast, sums_dtype


def run_reductions(step: Step, read: Read, sums: Tensor | None) -> list[NewState]:
    """Leaves the coefficients and the votes in `step`. None stands for sums to which this rank adds nothing."""
    if sums is None:
        sums = torch.zeros(read.shape, dtype=sums_dtype(step.plan.device), device=step.plan.device)
    if read.over_leaves:
        sums = sums.masked_fill(step.missing, 0) if step.absent else sums
        sums = step.shards.total_(sums) if step.shards and step.plan.groups else sums
    states: list[NewState] = []
    by_term = sums.unbind()
    for reduce in read.reductions:
        terms = {name: by_term[row] for name, row in reduce.rows.items()}
        for group, span in reduce.groups:
            for values in terms.values():
                all_reduce_(group, values[span])
        results = [
            (_by_leaves if read.over_leaves else _within_leaves)(step, reduce, x, terms) for x in reduce.families
        ]
        coefficients = {name: _joined([x[name] for x, _ in results]) for name in reduce.stage.coefficients}
        if (votes := coefficients.pop(SKIP, None)) is not None:
            step.vote(votes)
            if (pipeline := step.shards and step.shards.pipeline) and reduce.position == pipeline.last_voter:
                assert step.skip is not None
                step.skip = pipeline.vote(step.skip)
        step.coefficients[reduce.position] = coefficients
        for family, (_, new) in zip(reduce.families, results, strict=True):
            states += [NewState(family.slots[name], x, reduce.stage.records) for name, x in new.items() if len(x)]
    return states


def store_states(step: Step, states: Sequence[NewState]) -> None:
    slots, values = list[int](), list[Tensor]()
    for own, value, records in states:
        value = cast(value, step.state[own[0]].dtype)
        if not records and step.skip is not None and not step.known_taken:
            value = step.unless_skipped(value, torch.stack([step.state[slot] for slot in own]))
        slots += own
        values += value.unbind()
    if step.absent:
        present = [step.plan.slots[slot].leaf not in step.absent for slot in slots]
        slots, values = list(compress(slots, present)), list(compress(values, present))
    if slots:
        step.store_all(slots, values)


def call_rule(
    step: Step,
    reduce: Reduce,
    sums: Tensors,
    state: Tensors,
    shape: tuple[int, ...],
    size: int | Tensor,
    names: Sequence[str] = (),
) -> tuple[Tensors, Tensors]:
    stage, device = reduce.stage, step.plan.device
    keywords = step.keywords(reduce.position, step.hyper[reduce.position], sums_dtype(device), device)
    for name in stage.vectors:
        keywords[name] = keywords[name].reshape(-1).clone()
        for group in step.plan.groups:
            all_reduce_max_(group, keywords[name])
    size = size if isinstance(size, int) else constant(size)
    return stage.call(Sums(sums, size, names, step.differentiated), state, keywords, shape)


def _by_leaves(step: Step, reduce: Reduce, family: Family, terms: Tensors) -> tuple[Tensors, Tensors]:
    """One call of the rule, with an entry for each label, or for each leaf that has a gradient."""
    ((_, _, size),), names, slots, present = family.batches, family.names, family.slots, None
    if reduce.membership is not None:
        terms = {name: torch.where(constant(reduce.membership), x, 0.0).sum(1) for name, x in terms.items()}
    elif family.leaves is None:
        terms = {name: x.sum(0, keepdim=True) for name, x in terms.items()}
    else:
        leaves = constant(family.leaves)
        if absent := {step.plan.leaves[i].path for i in step.absent}:
            kept = [i for i, name in enumerate(names) if name not in absent]
            present = (~step.missing)[leaves].nonzero_static(size=len(kept)).view(-1)
            names, leaves, size = tuple(names[i] for i in kept), leaves[present], constant(size)[present]  # type: ignore[arg-type]
            slots = {field: tuple(own[i] for i in kept) for field, own in slots.items()}
        terms = {name: x if len(names) == len(x) else x[leaves] for name, x in terms.items()}
    if names and step.shards and step.shards.pipeline:
        results = _across_stages(step, step.shards.pipeline, reduce, terms, _State(step, slots), size)
    elif names:
        results = call_rule(step, reduce, terms, _State(step, slots), (len(names),), size, names)
    else:
        nothing = torch.zeros(0, dtype=sums_dtype(step.plan.device), device=step.plan.device)
        results = dict.fromkeys(reduce.stage.coefficients, nothing), dict.fromkeys(slots, nothing)
    if present is None:
        return results
    coefficients, state = (
        {k: x.new_zeros(len(family.names)).index_put((present,), x) for k, x in y.items()} for y in results
    )
    return coefficients, state


def _across_stages(
    step: Step, pipeline: Pipeline, reduce: Reduce, terms: Tensors, state: Tensors, size: int | Tensor
) -> tuple[Tensors, Tensors]:
    """Runs the rule on the entries of all pipeline stages, and keeps the results for this stage's."""
    assert isinstance(size, Tensor)
    joined, rows = pipeline.join(reduce.position, [*terms.values(), size], list(state.values()))
    sums, sizes = dict(zip(terms, rows, strict=False)), rows[len(terms)].long()
    state = dict(zip(state, rows[len(terms) + 1 :], strict=True))
    results = call_rule(step, reduce, sums, state, (len(joined.names),), sizes, joined.names)
    coefficients, state = ({name: x[joined.own] for name, x in result.items()} for result in results)
    return coefficients, state


def _within_leaves(step: Step, reduce: Reduce, family: Family, terms: Tensors) -> tuple[Tensors, Tensors]:
    """A call of the rule for each of the family's blocks."""
    count, old = len(family.names), _State(step, family.slots)
    terms = {name: x[family.span].view(count, -1) for name, x in terms.items()}
    terms = terms if family.replicas == 1 else {name: x / family.replicas for name, x in terms.items()}
    results = []
    for span, shape, size in family.batches:
        sums, state = ({name: x[:, span].reshape(shape) for name, x in y.items()} for y in (terms, old))
        results.append(call_rule(step, reduce, sums, state, shape, size))
    coefficients, state = (
        {name: _joined([x[name].reshape(count, -1) for x in by_batch], 1) for name in by_batch[0]}
        for by_batch in zip(*results, strict=True)
    )
    if SKIP in coefficients and step.absent and family.leaves is not None:
        coefficients[SKIP] = coefficients[SKIP].masked_fill(step.missing[constant(family.leaves), None], 0)
    return {name: x.flatten() for name, x in coefficients.items()}, state


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


class _State(Mapping[str, Tensor]):
    """Copies of a family's state. A field is gathered only if the rule reads it."""

    def __init__(self, step: Step, slots: Mapping[str, Sequence[int]]) -> None:
        self._step, self._slots = step, slots

    def __getitem__(self, field: str) -> Tensor:
        step = self._step
        return cast(torch.stack([step.state[slot] for slot in self._slots[field]]), sums_dtype(step.plan.device))

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)
