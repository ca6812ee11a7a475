"""Exchanged matrices on the kernels: in Triton's interpreter on CPU ranks, and compiled on a GPU."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from sharded import (
    alone,
    assert_matches,
    assert_replicas_identical,
    assert_steps_match,
    collectives,
    mesh_of,
    named,
    randn,
    recipe,
    shard,
    wire_in_16_bits,
)
from test_sharded_layouts import READINGS, SHAPES, scattered
from test_sharded_rows import ATTENTION, both
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import _disable_current_modes

import dmuon_fx as fx
import oracle
from operations import Operations

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def needs_the_interpreter_or_a_gpu(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")


class OnTorch:
    """A chain that stays on torch operations, to compare with."""

    def __init__(self, tx):
        self.init, self._tx = tx.init, tx

    def update(self, *arguments):
        with fx.use_backend("torch"), _disable_current_modes():
            return self._tx.update(*arguments)


@contextmanager
def kernels(device, backend=None):
    """Gives what torch runs all the same."""
    backend = backend or ("triton" if device == "cpu" else "auto")
    with wire_in_16_bits(), fx.use_backend(backend), Operations() as ran:
        yield ran


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@on_ranks(2, 4, gpu=(2,))
def test_random_layouts_give_the_single_result_with_every_pass_on_the_kernels(device, seed):
    whole = randn(SHAPES | {"experts": (2, 4, 6), "grouped_experts": (1, 2, 4, 3)}, device, torch.float32)
    tx = alone(fx.segment_clip(1.0), fx.muon_update(0.02, weight_decay=0.1, scale="original", matrices=READINGS))
    with kernels(device) as ran, fx.workspace_limit([4000, 1 << 30][seed]):
        assert_steps_match(tx, whole, scattered(whole, device, seed), 2e-2, steps=1 + seed, single=OnTorch(tx))
    assert not ran.stepped


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@on_ranks(4, gpu=(2,))
def test_normuon_and_qk_clip_give_the_single_result_on_random_layouts(device, seed):
    whole = randn({"five": (5, 8), "experts": (4, 4, 8), "qkv": (12, 5), **ATTENTION}, device, torch.float32)
    tx = both(matrices={"qkv": READINGS["qkv"]})
    with kernels(device) as ran:
        assert_steps_match(tx, whole, scattered(whole, device, seed), 2e-2, steps=1, single=OnTorch(tx))
    assert not ran.stepped


@on_ranks(2, gpu=(2,))
def test_transposed_views_stay_on_a_16_bit_wire_and_a_users_function_keeps_its_passes_on_the_kernels(device):
    whole = randn({"flipped": (8, 24), "heads": (8, 16)}, device, torch.float32)
    views = {"flipped": fx.Rearrange("i o -> o i"), "heads": fx.Rearrange("o (h d) -> h o d", h=2)}
    params = {path: shard(value, mesh_of(device), Shard(0)) for path, value in whole.items()}
    tx = fx.chain(fx.matrixwise(lambda x: x.cumsum(-2)), fx.muon_update(0.02, matrices=views, scale="original"))
    with kernels(device) as ran, collectives() as calls:
        updates, _ = tx.update(params, tx.init(params), params)
    assert_matches(updates, OnTorch(tx).update(whole, tx.init(whole), whole)[0], 2e-2)
    assert not ran.stepped and any(call.dtype == torch.float16 for call in named(calls, "all_to_all"))


@pytest.mark.slow
@on_ranks(2, gpu=(2,))
def test_a_leaf_whose_blocks_stay_home_or_span_rounds_keeps_all_its_state(device):
    whole, mesh = randn({"qkv": (32, 16), "experts": (3, 8, 16)}, device, torch.float32), mesh_of(device)
    params = {"qkv": shard(whole["qkv"], mesh, Shard(0)), "experts": shard(whole["experts"], mesh, Shard(2))}
    polar = fx.newton_schulz(matrices={"qkv": fx.RowBlocks(8, 16, 8)})
    tx = alone(fx.scale_by_adam(name="before"), polar, fx.momentum(), fx.segment_clip(1.0), fx.scale_by_lr(0.1))
    with kernels(device) as ran, fx.workspace_limit(1):
        assert_steps_match(tx, whole, params, 2e-2, single=OnTorch(tx))
    assert not ran.stepped


@on_ranks(2, 4, gpu=(2,))
def test_ranks_on_different_backends_agree_and_replicas_that_do_not_send_keep_their_state(device):
    whole, mesh = randn({"a": (24, 40), "b": (41, 16), "c": (8, 8)}, device, torch.float32), mesh_of(device)
    grid = mesh_of(device, 2, mesh.size() // 2)
    params = {path: shard(whole[path], grid, Replicate(), Shard(0)) for path in "ab"}
    params["c"] = shard(whole["c"], mesh, Shard(1))
    tx, on_torch = recipe(), dist.get_rank() % 2
    single, expected, state = OnTorch(tx), tx.init(whole), tx.init(params)
    grads = {path: 100 * param for path, param in params.items()}
    with kernels(device, "torch" if on_torch else None) as ran:
        result = tx.update(grads, state, params)
    assert_matches(result, single.update({path: 100 * x for path, x in whole.items()}, expected, whole), 2e-2)
    assert bool(ran.stepped) == on_torch and len(ran.shapes("hardshrink")) == 3 * on_torch  # each leaf's momentum


@on_ranks(2, gpu=(2,))
def test_replicas_on_different_backends_share_every_matrix_however_slow_their_link(device):
    whole, tx = randn({"a": (24, 40), "b": (16, 16)}, device, torch.float32), fx.newton_schulz()
    grads = {path: shard(value, mesh_of(device), Replicate()) for path, value in whole.items()}
    with kernels(device, "torch" if dist.get_rank() else None), fx.link_rates(within_node=1.0):
        updates, _ = tx.update(grads, tx.init(grads))
    assert_matches(updates, {path: oracle.polar(value, fx.HALLEY).float() for path, value in whole.items()}, 2e-2)
    assert_replicas_identical(updates)


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [False, True])
@on_ranks(2, gpu=(2,))
def test_shards_keep_the_whole_range_of_float32_though_their_blocks_differ_in_scale(device, mixed):
    matrix = oracle.with_spectrum(20, 512).to(device)
    matrix /= matrix.abs().max()
    # A shard has two blocks, and its last two rows are the second. Scales change at 2⁻⁷.
    uneven = torch.tensor([*[2**-7.1] * 8, 1 / 16, 1 / 16, *[2**-7.1] * 10], device=device)[:, None] * matrix
    lopsided = torch.cat([0 * matrix[:10], 1e-30 * matrix[10:]])
    cases = [0 * matrix, 1e-40 * matrix, torch.finfo(torch.float32).max * matrix, uneven, lopsided]
    tx = fx.newton_schulz(schedule=fx.JORDAN)
    grads = [shard(values.float(), mesh_of(device), Shard(0)) for values in cases]
    with kernels(device, "torch" if mixed and dist.get_rank() else None):
        updates, _ = tx.update(grads, tx.init(grads))
    assert_matches(updates, [oracle.polar(values, fx.JORDAN).float() for values in cases], 2e-2)


@on_ranks(2, gpu=(2,))
def test_a_skipped_step_and_a_gradient_missing_everywhere_change_nothing(device):
    whole, tx = randn({"w": (8, 16), "unused": (8, 16)}, device, torch.float32), recipe()
    params = {path: shard(value, mesh_of(device), Shard(0)) for path, value in whole.items()}
    state, expected = tx.init(params), tx.init(whole)
    with kernels(device) as ran:
        tx.step_({"w": params["w"] * (torch.inf if dist.get_rank() else 1), "unused": params["w"]}, state, params)
        assert_matches([params, state["momentum"]], [whole, expected["momentum"]], 0)
        tx.step_({"w": params["w"].clone(), "unused": None}, state, params)
    with fx.use_backend("torch"):
        tx.step_({"w": whole["w"].clone(), "unused": None}, expected, whole)
    assert_matches([params, state["momentum"]], [whole, expected["momentum"]], 1e-3)
    assert_matches(params["unused"], whole["unused"], 0)
    assert not ran.stepped
