"""From a call's pytrees to a flat step, and back."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import chain, compress, count, repeat
from operator import is_, is_not
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..backends.step import Step
from ..cache import AddressedList, put
from ..capture import is_capturing, keep_for_replay
from ..modes import is_only_batched, is_plain, outside_inference_mode
from ..plan.hyper import ByStage, Scalar, resolve_all
from ..plan.plan import COUNT, FORMAT
from ..plan.stages import Elementwise, Node, Stage
from ..plan.state import State
from ..plan.tree import PyTree, flatten
from ..settings import current_backend, use_backend
from ..sharding.dtensor import unwrap, wrap
from ..sharding.fill import fill_
from ..sharding.shards import share_failure
from .binding import Binding, Flat, FlatCall, missing_params
from .checks import Target
from .dispatch import backend, backend_for
from .execute import execute
from .memory import fallback_reason
from .offload import OffloadedStep, room_for_gradients

_UNCHANGED = nullcontext()


def update(
    nodes: tuple[Node, ...], stages: Sequence[Stage], grads: PyTree, state: State, params: PyTree
) -> tuple[PyTree, Any]:
    flat_grads, flat_state = flatten(grads), flatten(state)
    run_flat(FlatCall(nodes, flat_grads, flat_state, _flatten_if_given(params)), hyper_of(stages), None)
    return flat_grads[1].unflatten(flat_grads[0]), flat_state[1].unflatten(flat_state[0])


def in_place(
    nodes: tuple[Node, ...], stages: Sequence[Stage], grads: PyTree, state: State, params: PyTree, written: Target
) -> None:
    with torch.no_grad():
        run_flat(FlatCall(nodes, flatten(grads), flatten(state), _flatten_if_given(params)), hyper_of(stages), written)


def _flatten_if_given(params: PyTree) -> Flat | None:
    return None if params is None else flatten(params)


def hyper_of(stages: Sequence[Stage]) -> ByStage:
    return [stage.hyper for stage in stages]


def run_flat(call: FlatCall, given: ByStage, written: Target) -> None:
    """`given` stands for the nodes' hyperparameters. A pure step leaves its results in the gradients and the state."""
    if not written and torch.is_inference_mode_enabled():
        with outside_inference_mode():
            return run_flat(call, given, written)
    grads, state, params = call.grads, call.state, call.params
    try:  # every check is made here, so that other ranks can be told of a refusal
        binding = call.bind()
        gradients, slots = binding.grads.take(grads[0]), binding.slots.take(state[0])
        leaves = None if params is None else binding.params.take(params[0])
        hyper = resolve_all(given, slots[COUNT])
        live: list[Any] = [x for values in hyper for x in values.values() if type(x) is not float]
        step = _step(call, binding, hyper, live, gradients, slots, leaves, written)
        rest_of_check = _check_memory(binding, step, gradients, live, written)
        needs_torch = binding.needs_torch or (step.plain and any(map(fallback_reason, live)))
        runs_on = "torch" if needs_torch or not binding.shards else _backend_line(current_backend(), step.plan.device)
    except Exception as error:
        share_failure(call.nodes, (params or grads)[0], error)
        raise
    if shards := binding.shards:
        with _UNCHANGED if written else torch.no_grad():
            shards.begin(gradients, step.updates, leaves, step.hyper, written == "grads", runs_on)
    _execute(binding, step, gradients, written, needs_torch, rest_of_check)
    if not written:
        _separate(step.updates, unwrap(gradients) if shards else gradients, step.plain)
        _separate(step.state, unwrap(slots) if shards else slots, step.plain, but=FORMAT)
        if shards and (any(shards.params) or any(shards.state)):
            step.updates, step.state = wrap(step.updates, shards.updates), wrap(step.state, shards.state)
        put(grads[0], binding.grads.positions, step.updates)
        put(state[0], binding.slots.positions, step.state)
    elif shards:  # autograd watches a DTensor's own version, not its shard's
        changed = gradients if written == "grads" else binding.moving.take(leaves or ())
        increment_version([x for x in (*changed, *slots) if x is not None])


def _execute(
    binding: Binding,
    step: Step,
    gradients: Sequence[Any],
    written: Target,
    needs_torch: bool,
    before_writing: Callable[[], None] | None,
) -> None:
    offloaded = binding.host and OffloadedStep(binding.host, step)
    as_given = not step.shards or (step.shards.grads_as_given and not offloaded)
    prepared = binding.prepared if as_given else binding.prepared_for(step.updates)
    step.gradient_forms = prepared.gradient_forms
    if is_capturing(binding.plan.device):
        keep_for_replay(binding.plan, prepared.programs)
    try:
        forced = use_backend("torch") if needs_torch else _UNCHANGED
        room = room_for_gradients(binding.plan) if offloaded else _UNCHANGED
        with forced, room, torch.set_grad_enabled(torch.is_grad_enabled() and step.differentiated):
            execute(step, backend_for(step, prepared.programs), before_writing)
        if written == "grads":
            _write_over(gradients, step)
        if offloaded:
            offloaded.finish()
    except BaseException as error:
        if offloaded:
            offloaded.wait()
        if step.wrote:
            _raise_partly_applied(error, written)
        raise


def _step(
    call: FlatCall,
    binding: Binding,
    hyper: list[dict[str, Scalar]],
    live: list[Any],
    grads: Sequence[Any],
    state: Sequence[Any],
    params: Sequence[Any] | None,
    written: Target,
) -> Step:
    """Refuses a call that cannot run in torch's present mode. `live` has the hyperparameters that are tensors."""
    if params is None:
        _check_idle(binding.param_readers, hyper)
    plain = is_plain(chain(live, grads, state) if binding.may_require_grad else live)
    differentiated = not (plain or is_only_batched(chain(live, grads, state, params or ())))
    shards = binding.shards
    if shards and not plain:
        raise RuntimeError(
            "a sharded step cannot be differentiated, batched or traced. "
            "Call it outside torch.func and torch.compile, on gradients that do not require grad."
        )
    if written == "grads" and not plain:
        raise RuntimeError("update_ cannot be differentiated or batched. Under torch.func, call tx.update.")
    if shards:
        grads, state, params = call.local(binding)
    leaves = None if params is None else AddressedList(params)
    updates, slots = AddressedList(grads), AddressedList(state)
    step = Step(binding.plan, bool(written), plain, differentiated, updates, leaves, slots, hyper)
    step.shards, step.targets = shards, list(step.updates) if written == "grads" else None
    return step


@cache
def _backend_line(setting: str, device: torch.device) -> str:
    """Replicas compare it, since they may each compute a matrix only on the same kernels."""
    return backend(device)


def _check_memory(
    binding: Binding, step: Step, gradients: Sequence[Any], live: list[Any], written: Target
) -> Callable[[], None] | None:
    """Returns what is left to do before the first write. The host then does it while the device takes the norms."""
    memory, params = binding.memory, step.params or []
    if not (written and step.plain):
        if not step.differentiated:
            memory.check_pure(step.updates, params, step.state, batched=not step.plain)
        return None

    def check(grads: list[Any]) -> None:
        overwrite = memory.check_in_place(written, grads, params, step.state)
        if any(map(overwrite.memory.holds, live)):  # such as a learning rate that is itself trained
            step.hyper = [{k: x.clone() if isinstance(x, Tensor) else x for k, x in own.items()} for own in step.hyper]
        overwrite.protect(step.updates if written == "params" else params)

    # Other ranks must hear of a refusal before any collective, and offloading replaces the tensors.
    if not (binding.shards or binding.host or live) and memory.check_for_early_reads(written, step.updates, step.state):
        return partial(check, list(gradients))
    check(step.updates)
    return None


def _separate(results: list[Any], arguments: Sequence[Any], plain: bool, but: int | None = None) -> None:
    """Copies each result that is an argument, or a view. Writing it in a later step must change nothing else."""
    shared = set(compress(count(), map(is_, results, arguments)))
    if plain:
        bases = map(getattr, results, repeat("_base"), repeat(None))
        shared.update(compress(count(), map(is_not, bases, repeat(None))))
    if not (places := [i for i in shared if i != but and results[i] is not None]):
        return
    sources = [results[i].detach() if plain else results[i] for i in places]
    if plain and len(places) > 1:
        torch._foreach_copy_(copies := list(map(torch.empty_like, sources)), sources)
    else:
        copies = list(map(torch.clone, sources))
    put(results, places, copies)


def _raise_partly_applied(error: BaseException, written: Target) -> NoReturn:
    message = (
        f"the step is partly applied: {type(error).__name__} came after some of {written} or state were written. "
        "Restore both, as from a checkpoint."
    )
    if isinstance(error, Exception):
        raise RuntimeError(f"{message} The cause: {error}") from error
    # Ctrl-C keeps its type. A handler that saves a checkpoint seldom prints it, so there is a warning too.
    error.args = (message,)
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    finally:
        raise error


def _write_over(gradients: Sequence[Any], step: Step) -> None:
    """The kernels leave an update in its gradient where they can. This copies the others."""
    assert step.targets is not None
    for i in compress(count(), map(is_not, step.targets, step.updates)):
        if (gradient := gradients[i]) is not None:
            update = step.update_of(step.plan.leaves[i])
            if step.shards and (spec := step.shards.updates[i]):
                (update,) = wrap([update], [spec])
            fill_(gradient, update)


def _check_idle(param_readers: dict[int, tuple[Elementwise, str]], hyper: list[dict[str, Scalar]]) -> None:
    for position, (stage, path) in param_readers.items():
        value = hyper[position].get(stage.idle_at_zero or "")
        if isinstance(value, Tensor) or value != 0:
            raise missing_params(stage.name, path)
