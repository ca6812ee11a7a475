"""Long runs, several streams, the caller's own graph, moved parameters and running out of memory."""

import copy
import cProfile
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
import torch

import dmuon_fx as fx
from trees import assert_identical, clone, random_like


def recipe(lr=0.01):
    return fx.chain(fx.segment_clip(1.0), fx.muon(lr, weight_decay=0.1))


def model(device):
    width = 256 if device == "cuda" else 8
    shapes = {"wide": (width, 3 * width), "tall": (3 * width, width), "embed": (100, width), "bias": (width,)}
    return {path: torch.randn(shape, device=device) for path, shape in shapes.items()}


def run(params, all_grads):
    params, tx = clone(params), recipe()
    state = tx.init(params)
    for grads in all_grads:
        tx.step_(grads, state, params)
    return params, state


@pytest.mark.gpu
def test_memory_is_flat_over_2000_steps():
    params, tx = model("cuda"), recipe(fx.warmup_cosine(0.01, 100, 2000))
    state, used = tx.init(params), {}
    for step in range(2000):
        tx.step_(random_like(params), state, params)
        if step in (100, 1999):
            used[step] = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    assert used[100] == used[1999]
    assert state["count"] == 2000 and all(p.isfinite().all() for p in params.values())


@pytest.mark.gpu
@pytest.mark.parametrize("threads", [1, 2])
def test_two_optimizers_on_two_streams_do_not_disturb_each_other(target, threads):
    starts, tx = [model("cuda") for _ in range(2)], recipe()
    all_grads = [[random_like(start) for _ in range(8)] for start in starts]
    expected = [run(start, grads) for start, grads in zip(starts, all_grads, strict=True)]
    states, streams = [tx.init(start) for start in starts], [torch.cuda.Stream() for _ in starts]
    torch.cuda.synchronize()

    def step(i, number):
        with torch.cuda.stream(streams[i]), fx.use_backend(target.backend):
            tx.step_(all_grads[i][number], states[i], starts[i])

    with ThreadPoolExecutor(threads) as pool:
        for number in range(8):
            list(pool.map(step, range(2), [number] * 2))
    torch.cuda.synchronize()
    assert_identical(list(zip(starts, states, strict=True)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_the_callers_own_graph_replays_the_step_with_a_live_lr(backend):
    params, lr = model("cuda"), torch.tensor(0.01, device="cuda")
    grads, tx, graph = random_like(params), recipe(lr), torch.cuda.CUDAGraph()
    state = tx.init(params)
    with fx.use_backend(backend):
        tx.step_(grads, state, params)
        twin, twin_state = clone(params), clone(state)
        with torch.cuda.graph(graph):
            tx.step_(grads, state, params)
        for _ in range(4):
            lr.mul_(0.5)
            for grad in grads.values():
                grad.normal_()
            graph.replay()
            tx.step_(grads, twin_state, twin)
        assert_identical((params, state), (twin, twin_state))
        # The graph must keep its tables alive after the plan has left every cache.
        for size in range(1, 40):
            run({"bias": torch.ones(size, device="cuda")}, [{"bias": torch.ones(size, device="cuda")}])
        gc.collect()
        clutter = [torch.full((128,), -1, device="cuda") for _ in range(2000)]
        graph.replay()
        tx.step_(grads, twin_state, twin)
        del clutter
    assert_identical((params, state), (twin, twin_state))


@pytest.mark.slow
@pytest.mark.interpreter
def test_parameters_and_state_may_move_between_steps(target):
    params, tx = {path: torch.nn.Parameter(p) for path, p in model(target.device).items()}, recipe()
    all_grads = [random_like(params) for _ in range(4)]
    expected, state, old = run({path: p.detach() for path, p in params.items()}, all_grads), tx.init(params), []
    for grads in all_grads:
        tx.step_(grads, state, params)
        for p in params.values():
            old.append(p.data)
            p.data = p.data.clone()
            old[-1].fill_(torch.nan)
        state = copy.deepcopy(state)
    assert_identical(({path: p.data for path, p in params.items()}, state), expected)
    assert all(memory.isnan().all() for memory in old)


@pytest.mark.interpreter
def test_running_out_of_memory_writes_nothing_or_says_so(target, monkeypatch):
    start, tx = model(target.device), recipe()
    outcomes, earlier = [], [(random_like(start), clone(start))]
    tx.step_(earlier[0][0], tx.init(start), earlier[0][1])
    for failing in range(100):
        grads, params, state, calls = random_like(start), clone(start), tx.init(start), itertools.count()
        earlier.append((grads, params))  # at an address that it has just seen, a step may need no memory

        def allocate(function, *args, calls=calls, failing=failing, **keywords):
            if next(calls) == failing:
                raise torch.OutOfMemoryError("out of memory")
            return function(*args, **keywords)

        with monkeypatch.context() as patch:
            for name in ("empty", "cat", "eye"):
                patch.setattr(torch, name, partial(allocate, getattr(torch, name)))
            try:
                tx.step_(grads, state, params)
                break
            except torch.OutOfMemoryError:
                outcomes.append("nothing written")
            except RuntimeError as error:
                assert "partly applied" in str(error)
                outcomes.append("partly applied")
                continue
        assert_identical((params, state), (start, tx.init(start)))
    assert outcomes
    if target.backend != "torch":  # the kernels allocate before they write
        assert set(outcomes) == {"nothing written"}


@pytest.mark.interpreter
def test_a_kernel_that_fails_to_compile_leaves_everything_as_it_was(target, monkeypatch):
    if not target.gpu_kernels:
        pytest.skip("compiles no Triton kernel")
    import triton

    def broken(*args, **keywords):
        raise SyntaxError("cannot compile")

    def jit(fn, jit=triton.jit):
        return Mock(run=broken) if "erf" in fn.__code__.co_names else jit(fn)

    fx.backend(target.device)  # it imports the other kernels
    monkeypatch.setattr(triton, "jit", jit)
    start, last = model(target.device), fx.elementwise(lambda update, state, leaf: (update.erf(), state))
    tx = fx.chain(recipe(), last)
    params, state = clone(start), tx.init(start)
    with pytest.raises(SyntaxError, match="cannot compile"):
        tx.step_(random_like(start), state, params)
    assert_identical((params, state), (start, tx.init(start)))


@pytest.mark.interpreter
def test_a_step_sees_every_change_of_value_or_address_among_repeated_ones(target):
    def tx(lr, limit):
        return fx.chain(fx.segment_clip(limit), fx.scale_by_lr(lr))

    params, live = {"w": torch.zeros(4, device=target.device)}, torch.tensor(0.25, device=target.device)
    memory = torch.tensor([1.0] * 4 + [-2.0] * 5, device=target.device)
    first, second, unaligned = memory[:4], memory[4:8], memory[5:]
    state, expected = tx(1.0, 1.0).init(params), 0.0
    steps = [(1.0, 1.0, first), (2.0, 1.0, first), (2.0, 0.5, first), (2.0, 0.5, second), (2.0, 0.5, unaligned)]
    for lr, limit, grad in [*steps, (live, 0.5, first), *steps]:
        for _ in range(3):
            tx(lr, limit).step_({"w": grad}, state, params)
            expected -= float(lr) * limit * float(grad[0].sign()) / 2
            live.mul_(1.1)
            assert params["w"].tolist() == pytest.approx([expected] * 4, abs=1e-4)


@pytest.mark.interpreter
def test_the_kernels_python_calls_do_not_grow_with_the_leaves(target, monkeypatch):
    if not target.gpu_kernels:
        pytest.skip("other backends make calls for each batch")
    monkeypatch.setattr("triton.runtime.interpreter.GridExecutor.__call__", lambda *_, **__: None)  # it is Python too
    calls = []
    for layers in (3, 60):
        params = {
            f"{i}.{rank}": torch.ones((8,) * rank, device=target.device) for i in range(layers) for rank in (1, 2)
        }
        step = partial((tx := recipe()).step_, clone(params), tx.init(params), params)
        step()
        step()
        with cProfile.Profile() as profile:
            step()
        calls.append(sum(entry.callcount for entry in profile.getstats()))
    assert calls[1] < calls[0] + 30
