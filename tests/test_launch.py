"""Launches, streams and graphs: their order, and what other threads and a caller's own graph can see of them."""

import gc
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import dmuon_fx as fx
from trees import assert_identical, clone, random_like

pytest.importorskip("triton")

import triton
import triton.language as tl

from dmuon_fx.kernels import driver
from dmuon_fx.kernels.launch import LAST, HostCall, Stream, TritonCall
from dmuon_fx.kernels.program import Program
from dmuon_fx.runtime.dispatch import kernels_for


@triton.jit
def _affine(values, source, target, times, plus):
    tl.store(values + target, tl.load(values + source) * times + plus)


@pytest.fixture
def kernels(target):
    if not target.gpu_kernels:
        pytest.skip("has no kernels")
    return kernels_for(torch.empty(0, device=target.device).device)


def recipe(limit=1.0):
    return fx.chain(fx.segment_clip(limit), fx.muon(0.1, weight_decay=0.1))


def model(device="cuda"):
    shapes = {"wide": (256, 768), "tall": (1024, 384), "small": (48, 80), "embed": (1000, 256), "bias": (256,)}
    return {path: torch.randn(shape, device=device) for path, shape in shapes.items()}


def train(start, gradients):
    params, tx = clone(start), recipe()
    state = tx.init(params)
    for grads in gradients:
        tx.step_(grads, state, params)
    return params, state


def affine(values, source, target, times, plus):
    return lambda arena: TritonCall(_affine, (1,), values, source, target, float(times), float(plus))


def program_of(kernels, launches):
    program = Program(kernels)
    program.reserve(8)
    program.launches += launches
    return program


@pytest.mark.interpreter
@pytest.mark.parametrize("host_stream", [Stream(0), Stream(1), LAST])
def test_kernels_and_host_calls_keep_their_order_and_host_calls_run_afresh(kernels, host_stream):
    values, added = torch.zeros(6, device=kernels.device), [0.0]
    own = max(host_stream.number, 0)

    def slowly_add():
        if values.is_cuda:
            torch.cuda._sleep(3_000_000)  # a kernel that does not wait for this would overtake it
        values[own] += added[0]

    program = program_of(
        kernels,
        [
            *((Stream(n), affine(values, 5, n, 1, n)) for n in (0, 1)),
            (host_stream, lambda arena: HostCall(slowly_add)),
            *((Stream(n, urgent=True), affine(values, n, n, 2, 0)) for n in (0, 1)),
            *((LAST, affine(values, n, 2 + n, 1, 100)) for n in (0, 1)),
        ],
    )
    for step in range(4):
        added[0] = 10.0 * step
        if values.is_cuda:
            torch.cuda._sleep(3_000_000)
        values[5] += 1
        program.run([])
        expected = [2 * (step + 1 + n) + 100 for n in (0, 1)]
        expected[own] += added[0] * (1 if host_stream == LAST else 2)
        assert values[2:4].tolist() == expected


@pytest.mark.interpreter
def test_a_host_call_may_run_another_program_or_raise(kernels):
    values, failing = torch.zeros(2, device=kernels.device), [True]
    inner = program_of(kernels, [(Stream(n), affine(values, n, n, 1, 1)) for n in (0, 1)])

    def nested():
        if failing.pop():
            raise KeyError("a user's function")
        inner.run([])

    outer = program_of(kernels, [(Stream(0), lambda arena: HostCall(nested)), (Stream(1), lambda _: HostCall(list))])
    with pytest.raises(KeyError):
        outer.run([])
    assert not values.is_cuda or torch.cuda.current_stream() == torch.cuda.default_stream()
    failing.append(False)
    outer.run([])
    assert values.tolist() == [1, 1]


@pytest.mark.gpu
def test_a_warm_step_launches_all_its_products_as_one_graph(kernels):
    tx, params = recipe(), model()
    grads, state = random_like(params), tx.init(params)
    tx.step_(grads, state, params)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        tx.step_(grads, state, params)
        torch.cuda.synchronize()
    products = [event for event in profiler.events() if "syrk" in event.name.lower()]
    assert len(products) > 10 and len({event.id for event in products}) == 1  # the id is that of the host's call


@pytest.mark.gpu
def test_a_graph_that_cannot_be_built_falls_back_to_launches(kernels, monkeypatch):
    start = model()
    gradients = [random_like(start) for _ in range(3)]
    expected = train(start, gradients)
    monkeypatch.setattr(driver.cu, "cuGraphInstantiate", lambda *_: (driver.cu.CUresult.CUDA_ERROR_NOT_SUPPORTED, None))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), pytest.warns(UserWarning, match="no CUDA graph"):
        actual = train(start, gradients)
    torch.cuda.synchronize()
    assert_identical(actual, expected)


@pytest.mark.gpu
def test_another_thread_may_wait_for_the_device_and_draw_random_numbers(target):
    start = model()
    gradients = [random_like(start) for _ in range(4)]
    expected = train(start, gradients)
    done, errors, draws = threading.Event(), [], []

    def disturb():
        try:
            while not done.is_set():
                torch.cuda.synchronize()
                draws.append(torch.rand(4, device="cuda"))
        except Exception as error:
            errors.append(error)

    torch.manual_seed(1)
    thread = threading.Thread(target=disturb)
    thread.start()
    try:
        for _ in range(6):
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):  # each stream gets new graphs
                actual = train(start, gradients)
            torch.cuda.synchronize()
            assert_identical(actual, expected)
    finally:
        done.set()
        thread.join()
    assert not errors
    torch.manual_seed(1)
    assert_identical(torch.stack(draws), torch.stack([torch.rand(4, device="cuda") for _ in draws]))


@pytest.mark.gpu
def test_the_collector_may_free_a_program_during_a_callers_capture(kernels):
    values, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    old, kept = (program_of(kernels, [(Stream(n), affine(values, n, n, 1, 1)) for n in (0, 1)]) for _ in range(2))
    for program in (old, old, old, kept):
        program.run([])
    del program
    with torch.cuda.graph(graph):
        del old
        gc.collect()
        kept.run([])
    graph.replay()
    assert values.tolist() == [5, 5]


@pytest.mark.gpu
def test_a_step_in_one_thread_stays_out_of_another_threads_capture(kernels):
    values, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    captured, stepped = (
        program_of(kernels, [(Stream(n), affine(values, first + n, first + n, 1, 1)) for n in (0, 1)])
        for first in (0, 2)
    )
    stepped.launches.append((Stream(0), lambda arena: HostCall(list)))  # so that it needs side streams
    stream = torch.cuda.Stream()

    def step():
        with torch.cuda.stream(stream):
            stepped.run([])

    captured.run([])
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        captured.run([])
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()
    torch.cuda.synchronize()
    assert values.tolist() == [1, 1, 1, 1]
    graph.replay()
    assert values.tolist() == [2, 2, 1, 1]


@pytest.mark.gpu
@pytest.mark.slow
def test_a_callers_graph_outlives_every_cache(target):
    limit, start = torch.tensor(0.5, device="cuda"), model()
    tx, grads = recipe(limit), random_like(start)
    runs = [(state := tx.init(start), clone(start)), (clone(state), clone(start))]
    for state, params in runs:
        tx.step_(grads, state, params)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tx.step_(grads, *runs[0])
    for size in range(1, 80):
        other = {"bias": torch.ones(size, device="cuda"), "gain": torch.ones(3, device="cuda")}
        tx.step_(clone(other), tx.init(other), other)
    gc.collect()
    overwritten = [torch.full((size,), 85, dtype=torch.uint8, device="cuda") for size in (512, 4096) * 2000]
    for _ in range(3):
        limit.mul_(0.5)
        graph.replay()
        tx.step_(grads, *runs[1])
    assert_identical(*runs)
    assert bool((torch.cat(overwritten) == 85).all())


@pytest.mark.gpu
@pytest.mark.slow
def test_graphs_that_come_and_go_leave_no_memory_behind(kernels):
    values = torch.zeros(2, device="cuda")

    def resident_after(programs):
        for _ in range(programs):
            program_of(kernels, [(Stream(n % 2), affine(values, n % 2, n % 2, 1, 1)) for n in range(20)]).run([])
        gc.collect()
        torch.cuda.synchronize()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    warm = resident_after(300)
    assert resident_after(1500) - warm < 16 << 20
    assert values.tolist() == [18000, 18000]


@pytest.mark.gpu
def test_two_devices_take_the_same_step_whichever_is_current(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    start = model()
    gradients = [random_like(start) for _ in range(3)]
    moved = [{path: x.to("cuda:1") for path, x in tree.items()} for tree in (start, *gradients)]
    torch.testing.assert_close(train(moved[0], moved[1:]), train(start, gradients), check_device=False)
    assert torch.cuda.current_device() == 0


AFTER_MAIN = """
import threading, torch, dmuon_fx as fx

def train():
    threading.main_thread().join()
    params, tx = {"w": torch.zeros(256, 384, device="cuda")}, fx.muon(0.1)
    tx.step_({"w": torch.randn(256, 384, device="cuda")}, tx.init(params), params)
    print(fx.backend().split(":")[0], bool(params["w"].any()))

threading.Thread(target=train).start()
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_kernels_load_in_a_thread_that_outlives_the_main_one(kernels):
    environment = os.environ | {"DMUON_FX_BACKEND": kernels.name}
    output = subprocess.check_output([sys.executable, "-c", AFTER_MAIN], env=environment, text=True)
    assert output.split() == [kernels.name, "True"]
