"""Takes a step through its plan's phases, on any backend."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..backends.opaque import call_opaque
from ..backends.reduce import run_reductions, store_states
from ..backends.step import Backend, NewState, Step
from ..cache import put
from ..modes import can_read
from ..plan.plan import COUNT, SKIPPED, Pass, Read
from ..sharding.exchange import run_rounds
from ..sharding.owners import Alongside, Exchange


def execute(step: Step, backend: Backend, before_writing: Callable[[], None] | None = None) -> None:
    plan = step.plan
    if type(None) in map(type, step.updates):
        _stand_in_for_absent(step)
    states = _read_and_vote(step, backend)
    if before_writing:
        before_writing()
    alongside = None
    for phase in backend.phases():
        if isinstance(phase, Alongside):
            alongside = phase
        elif isinstance(phase, Exchange):
            _exchange(step, backend, phase, alongside)
            alongside = None
        elif isinstance(phase, Pass):
            step.attempt(backend.run_pass, phase)
        elif isinstance(phase, Read):
            states += _reduce(step, backend, phase)
        else:
            call_opaque(step, phase)
    if step.shards:
        step.shards.finish()

    # Bookkeeping comes last, so that the host does it while the device works.
    for read, sums in step.logs:
        states += run_reductions(step, read, sums())
    store_states(step, states)
    for leaf in () if step.applies else plan.frozen:
        step.updates[leaf.index] = torch.zeros_like(step.update_of(leaf), dtype=leaf.work_dtype)
    for index in step.absent:
        step.updates[index] = None
    step.count([COUNT])
    step.count([SKIPPED], skipped=True)


def _exchange(step: Step, backend: Backend, exchange: Exchange, alongside: Pass | None) -> None:
    assert step.shards
    rounds = step.shards.rounds_of(exchange)
    worker = step.attempt(backend.worker, exchange, rounds)
    run_rounds(rounds, worker, step.attempt, partial(backend.run_pass, alongside) if alongside else None)


def _reduce(step: Step, backend: Backend, read: Read) -> list[NewState]:
    if read.fusions:
        return backend.run_read(read)
    return run_reductions(step, read, step.sums.get(read.reductions[0].position))


def _read_and_vote(step: Step, backend: Backend) -> list[NewState]:
    """Runs the reductions that come before any write, and decides whether the step is skipped."""

    def reduce_all() -> list[NewState]:
        return [state for read in step.plan.early for state in _reduce(step, backend, read)]

    readable = step.plan.may_skip and can_read(step.plan.device)
    if not (step.plan.may_skip and step.differentiated):
        states = reduce_all()
        step.known_taken = readable and not step.skip
        return states

    # A NaN in the branch that `where` drops would still reach a derivative. So unless the step is known to be taken,
    # derivatives go through a second read, of gradients that are zero if it is skipped.
    step.differentiated = readable  # else the first read only votes, and its norms need no derivatives
    with torch.set_grad_enabled(readable and torch.is_grad_enabled()):
        seen = reduce_all()
    step.differentiated = True
    step.known_taken = readable and not step.skip
    if step.known_taken:
        return seen
    skip, step.updates = step.skip, [None if update is None else step.unless_skipped(update) for update in step.updates]
    used = reduce_all()
    step.skip = skip
    return [x._replace(value=step.unless_skipped(x.value, y.value.detach())) for x, y in zip(used, seen, strict=True)]


def _stand_in_for_absent(step: Step) -> None:
    """Gives each missing gradient zeros of its usual form, so that every pattern of them runs the same programs."""
    forms: Sequence[Tensor] = step.gradient_forms  # type: ignore[assignment]
    absent = [leaf.index for leaf in step.plan.active if step.updates[leaf.index] is None]
    alike = {id(forms[i]): (forms[i], step.plan.leaves[i].device) for i in absent}
    sizes: dict[tuple[torch.dtype, torch.device], int] = {}
    for form, device in alike.values():
        size = form.untyped_storage().nbytes() // form.itemsize
        sizes[form.dtype, device] = max(sizes.get((form.dtype, device), 0), size)
    zeros = {(dtype, device): torch.zeros(size, dtype=dtype, device=device) for (dtype, device), size in sizes.items()}
    views = {key: zeros[x.dtype, device].as_strided(x.shape, x.stride()) for key, (x, device) in alike.items()}
    stand_ins = [views[id(forms[i])] for i in absent]
    put(step.updates, absent, stand_ins)
    if step.targets is not None:
        put(targets := list(step.targets), absent, stand_ins)
        step.targets = targets
    step.absent = frozenset(absent)
