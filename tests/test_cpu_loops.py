"""What is particular to the CPU's compiled loops. Every test that takes `target` runs on them too."""

import mmap
import multiprocessing
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import Tensor

import dmuon_fx as fx
import oracle
from dmuon_fx.backends import cpu
from operations import Operations

pytestmark = pytest.mark.skipif(not cpu.is_available(), reason="needs llvmlite and AVX2")

SHAPES = {"wide": (70, 201), "tall": (300, 260), "experts": (5, 9, 40), "embed": (700, 131), "bias": (7,), "gain": ()}
SPECIAL = torch.tensor([0.0, -0.0, 1e-45, -1e-39, 1e-8, 0.5, -1, 2, 65520, -3.4e38, torch.inf, -torch.inf, torch.nan])


@pytest.fixture(autouse=True)
def compiled_loops():
    with fx.use_backend("auto"):
        yield


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def train(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    params, *gradients = (
        {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()} for _ in range(3)
    )
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, weight_decay=0.1))
    state = tx.init(params)
    with Operations() as ran:
        for grads in gradients:
            tx.step_(grads, state, params)
    assert not ran.stepped
    return params, state


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def on_both(rule, grads, params):
    tx = fx.elementwise(rule)
    with fx.use_backend("torch"):
        expected = tx.update(grads, tx.init(params), params)[0]
    assert "apply], on kernels" in tx.explain(params)
    return tx.update(grads, tx.init(params), params)[0], expected


def test_every_listed_operation_gives_torchs_result():
    from test_kernels import every_operation

    torch.testing.assert_close(*on_both(every_operation, *torch.randn(2, 3001)), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "operation",
    [
        *(torch.maximum, torch.minimum, torch.pow, torch.div, torch.ne, torch.ge),
        *(lambda x, y, f=f: f(x) for f in (torch.sign, torch.neg, torch.rsqrt, torch.sigmoid, torch.log1p)),
        *(lambda x, y, f=f: f(x) for f in (torch.Tensor.half, torch.Tensor.bfloat16, torch.relu, torch.isnan)),
    ],
)
def test_zeros_subnormals_infinities_and_nans_are_treated_as_torch_does(operation):
    x, y = torch.cartesian_prod(SPECIAL, SPECIAL).T.contiguous()
    results = on_both(lambda update, state, leaf: (operation(update, leaf.param).float(), state), x, y)
    torch.testing.assert_close(*results, rtol=1e-6, atol=2e-45, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrowing_rounds_every_kind_of_float32_as_torch_does(dtype):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    x = (bits + torch.tensor([0, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(
        torch.float32
    )
    assert_identical(*on_both(lambda update, state, leaf: (update.to(dtype).float(), state), x, x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_writes_nothing_beside_its_tensors(dtype):
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(0.1))
    for shape in [(1,), (15,), (17,), (3, 5), (17, 33), (33, 17)]:
        size = torch.Size(shape).numel()
        memory = torch.full((2, size + 100), torch.nan, dtype=dtype)
        params, grads = (row[51 : 51 + size].view(shape).normal_() for row in memory)
        state = tx.init(params)
        with Operations() as ran:
            tx.step_(grads, state, params)
        assert state["count"] == 1 and not ran.stepped
        assert memory[:, 51 : 51 + size].isfinite().all() and memory.isnan().sum() == 200


@pytest.mark.parametrize("schedule", [fx.HALLEY, fx.halley(quintics=3), fx.POLAR_EXPRESS], ids=lambda s: s.name)
def test_random_shapes_equal_the_oracle(schedule):
    chance = random.Random(0)
    for _ in range(25):
        rows, cols = (chance.choice([1, 15, 16, 17, 32, 33, chance.randint(1, 330)]) for _ in "rc")
        x = torch.randn(chance.randint(1, 3), rows, cols)
        assert oracle.error(fx.orthogonalize(x, schedule=schedule), oracle.polar(x, schedule)) < 1e-4, x.shape


def test_the_result_does_not_depend_on_the_number_of_threads():
    with threads(1):
        expected = train()
    for count in (2, 7):
        with threads(count):
            assert_identical(train(), expected)


def test_python_threads_can_step_at_once():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: train(), range(8)))
    for result in results:
        assert_identical(result, train())


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_worker_compiles_and_steps():
    with threads(2):
        expected = train()

    def worker():
        torch.set_num_threads(1)  # as a DataLoader's does: OpenMP's threads do not survive a fork
        assert_identical(train(), expected)
        x = torch.randn(9)
        torch.testing.assert_close(*on_both(lambda update, state, leaf: (update.cos().sin(), state), x, x))

    child = multiprocessing.get_context("fork").Process(target=worker, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_views_and_tensors_without_memory_of_their_own_are_read_as_their_values():
    tx, x = fx.chain(fx.segment_clip(1.0), fx.muon(0.1)), torch.randn(6, 40)
    params = torch.randn(6, 20)
    for grads in (x[:, ::2], x[:1, :20].expand(6, 20), x[:, :20].T.contiguous().T):
        with Operations() as ran:
            results = [tx.update(g, tx.init(params), params) for g in (grads, grads.contiguous())]
        assert_identical(*results)
        assert not ran.stepped
    for grads in (torch._neg_view(params), torch._efficientzerotensor(6, 20)):
        values = torch.zeros(6, 20).add_(grads)
        torch.testing.assert_close(*(tx.update(g, tx.init(params), params) for g in (grads, values)))
        torch.testing.assert_close(fx.orthogonalize(grads), fx.orthogonalize(values), rtol=0, atol=1e-4)


def test_a_dropped_results_memory_is_used_again_and_a_kept_ones_never():
    tx, grads = fx.momentum(0.5, nesterov=False), {"a": torch.ones(300, 301), "b": torch.ones(300, 301)}
    holds = [lambda x: x, lambda x: x[7], Tensor.numpy, torch.from_dlpack, Tensor.share_memory_, None]
    chance, state, kept, mapped = random.Random(0), tx.init(grads), [], mock.Mock(wraps=mmap.mmap)
    for step in range(20):
        updates, state = tx.update(grads, state)
        if hold := chance.choice(holds):
            kept.append((hold(chance.choice([updates["a"], state["momentum"]["m"]["b"]])), 2 - 0.5**step))
    for step in range(6):
        with mock.patch.object(mmap, "mmap", mapped if step >= 3 else mmap.mmap):
            updates, state = tx.update(grads, state)
    assert all((x == value).all() for x, value in kept)
    assert not mapped.called and not updates["a"].untyped_storage().resizable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_that_bypass_the_caches_are_the_same_at_any_alignment(dtype):
    """Under vmap, an odd size puts each member at another offset."""
    grads = {"a": torch.randn(3, 1 << 21 | 1).to(dtype), "b": torch.randn(3, 37).to(dtype)}
    tx, results = fx.scale_by_adam(state_dtype=dtype), []
    assert grads["a"].numel() >= pytest.importorskip("dmuon_fx.backends.cpu.program").OVERFLOWS_CACHE
    for backend in ("auto", "torch"):
        with fx.use_backend(backend), threads(3), Operations() as ran:
            results.append(torch.vmap(tx.update)(grads, torch.vmap(tx.init)(grads)))
        assert bool(ran.stepped) == (backend == "torch")
    torch.testing.assert_close(*results)


def test_spare_memory_is_freed_with_the_state():
    tx, grads, made, new = fx.segment_clip(1.0), torch.ones(1 << 20), weakref.WeakSet(), mmap.mmap
    state = tx.init(grads)
    with mock.patch.object(mmap, "mmap", lambda *args: made.add(pages := new(*args)) or pages):
        for _ in range(4):
            state = tx.update(grads, state)[1]
    assert len(made) == 1
    del state
    assert not made


def test_backend_and_explain_name_the_loops():
    assert fx.backend("cpu").startswith("llvm: ")
    assert "on kernels" in fx.muon(0.1).explain(torch.ones(3, 3))


def test_the_loops_are_not_used_without_llvmlite():
    with mock.patch.dict(sys.modules, llvmlite=None):
        assert not cpu.is_available.__wrapped__()


ON_AVX2_WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, dmuon_fx as fx
assert "llvmlite" not in sys.modules
from dmuon_fx.backends.cpu import jit
jit.FEATURES.update({name: False for name in jit.FEATURES if name.startswith(("avx512", "avx10", "amx"))})
sys.path.insert(0, sys.argv[1])
from test_cpu_loops import train
torch.save([train(), train(torch.bfloat16)], sys.argv[2])
"""


def test_a_processor_with_only_avx2_gets_the_same_bits_and_triton_is_not_needed(tmp_path, request):
    subprocess.run([sys.executable, "-c", ON_AVX2_WITHOUT_TRITON, request.path.parent, tmp_path / "out"], check=True)
    assert_identical(torch.load(tmp_path / "out"), [train(), train(torch.bfloat16)])
