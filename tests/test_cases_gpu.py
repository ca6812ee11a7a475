"""Faults that only a GPU shows."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import dmuon_fx as fx
import oracle
from trees import assert_identical, clone, first_update, random_like

pytestmark = pytest.mark.gpu


def recipe(lr=0.1):
    return fx.chain(fx.segment_clip(1.0), fx.muon(lr, weight_decay=0.1))


def model():
    shapes = {"wide": (256, 768), "tall": (768, 256), "embed": (1000, 256), "bias": (256,)}
    return {path: torch.randn(shape, device="cuda") for path, shape in shapes.items()}


def test_a_batch_beyond_32_bit_offsets_gives_each_matrix_its_own_result(target):
    if target.backend == "torch":
        pytest.skip("the offsets are torch's own")
    if torch.cuda.mem_get_info()[0] < 36 << 30:
        pytest.skip("needs 36 GiB of free GPU memory")
    grads = torch.randn(320, 2560, 3072, device="cuda", dtype=torch.bfloat16)
    tx = fx.newton_schulz(matrices=fx.Batch())
    updates = first_update(tx, grads, grads)
    # Matrix 273 straddles element 2³¹.
    errors = [oracle.error(updates[i], first_update(tx, grads[i : i + 1].clone())[0]) for i in (0, 273, 319)]
    size = updates[319].norm().item()
    del grads, updates
    torch.cuda.empty_cache()
    assert max(errors) < target.tolerance
    assert 0.8 < size / 2560**0.5 < 1.2


def test_a_new_lr_each_step_compiles_nothing_and_holds_no_more_memory(target, monkeypatch):
    triton = pytest.importorskip("triton")
    params = [torch.randn(48 + 8 * (i % 4), 64 + 8 * i, device="cuda") for i in range(20)]
    state = recipe().init(params)

    def run(steps):
        for step in steps:
            recipe(0.1 / (1 + step)).step_(random_like(params), state, params)
        torch.cuda.synchronize()
        return torch.cuda.memory_reserved()

    warm = run(range(20))
    loaded = []  # Triton makes one of these for each kernel that it compiles or reads from its disk cache
    construct = triton.compiler.CompiledKernel.__init__
    monkeypatch.setattr(triton.compiler.CompiledKernel, "__init__", lambda *a: loaded.append(a) or construct(*a))
    assert run(range(20, 200)) <= warm
    assert not loaded
    assert state["count"] == 200


def test_the_profiler_shows_the_forced_backends_kernels(target):
    tx, params = recipe(), model()
    grads, state = random_like(params), tx.init(params)
    ours = {"elementwise_pass", "triton_syrk", "HopperSyrk"}
    for call in (tx.update, tx.step_):
        call(grads, state, params)
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            call(grads, state, params)
            torch.cuda.synchronize()
        names = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
        seen = {kernel for kernel in ours if any(kernel in name for name in names)}
        assert names
        if target.backend == "cute":
            assert seen >= ours - {"triton_syrk"}
        else:
            assert seen == (ours - {"HopperSyrk"} if target.backend == "triton" else set())


def test_another_stream_gives_the_same_result(target):
    tx, start = recipe(), model()
    gradients = [random_like(start) for _ in range(5)]

    def run():
        params = clone(start)
        state = tx.init(params)
        for grads in gradients:
            torch.cuda._sleep(2_000_000)  # work on the wrong stream would overtake the copy below
            tx.step_(clone(grads), state, params)
        torch.cuda.synchronize()
        return params, state

    expected = run()
    with torch.cuda.stream(torch.cuda.Stream()):
        actual = run()
    assert_identical(actual, expected)


def test_a_warm_step_never_waits_for_the_device(target):
    tx, params = recipe(lambda step: 0.1 / (1 + step)), model()
    state = tx.init(params)

    def run():
        for _ in range(5):
            tx.step_(random_like(params), state, params)
            fx.clip_stats(tx.update(random_like(params), state, params)[1])

    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state["count"] == 10


def test_scratch_memory_stays_under_the_limit_at_any_depth(target):
    tx, limit = recipe(), 128 << 20
    params = [torch.randn(512, 1024, device="cuda") for _ in range(192)]
    grads, state = random_like(params), tx.init(params)
    grads[0] @ grads[0].T  # cuBLAS takes its own workspace once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with fx.workspace_limit(limit):
        tx.step_(grads, state, params)
    assert torch.cuda.max_memory_allocated() - before <= 1.1 * limit
