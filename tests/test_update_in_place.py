"""`update_` writes over the gradients. The contract test runs it on every transform; here are its edges."""

import random

import pytest
import torch

import dmuon_fx as fx
import oracle
from operations import Operations
from trees import assert_identical, clone

CLIP = fx.segment_clip(1.0, segments="all")


def clipped(grads):
    scale = oracle.clip_coefficient([g.cpu().double() for g in grads.values()], 1.0)
    return {path: g.cpu().double() * scale for path, g in grads.items()}


def randn(target, *shape, dtype=torch.float32):
    return torch.randn(shape).to(target.device, dtype)


def were_copied_into(grads, ran):
    return not {x.data_ptr() for x in ran.copied_into}.isdisjoint(x.data_ptr() for x in grads.values())


def assert_clips(grads, tolerance=1e-6):
    expected = clipped(grads)
    CLIP.update_(grads, CLIP.init(clone(grads)))
    assert max(oracle.error(grads[path], expected[path]) for path in grads) < tolerance


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernels_clip_dense_gradients_where_they_lie(target, dtype):
    grads = {
        "matrix": randn(target, 37, 70, dtype=dtype),
        "transposed": randn(target, 9, 5, dtype=dtype).T,
        "conv": randn(target, 6, 4, 3, 3, dtype=dtype).contiguous(memory_format=torch.channels_last),
        "unaligned": randn(target, 34, dtype=dtype)[1:],
        "scalar": randn(target, dtype=dtype),
    }
    with Operations() as ran:
        for _ in range(3):  # the third is a replay
            for grad in grads.values():
                grad.normal_()
            assert_clips(grads, max(1e-6, torch.finfo(dtype).eps))
    assert were_copied_into(grads, ran) == (target.backend == "torch")


@pytest.mark.interpreter
def test_the_kernels_write_a_whole_step_where_the_gradients_lie(target):
    params, grads = ({"w": randn(target, 20, 48), "bias": randn(target, 20)} for _ in range(2))
    rules = {"w": oracle.muon(0.1, fx.HALLEY, weight_decay=0.2), "bias": oracle.adamw(0.1, weight_decay=0)}
    expected = {path: rule(grads[path].cpu().double(), params[path].cpu().double()) for path, rule in rules.items()}
    tx, before = fx.muon(0.1, weight_decay=0.2), clone(params)
    with Operations() as ran:
        tx.update_(grads, tx.init(params), params)
    assert were_copied_into(grads, ran) == (target.backend == "torch")
    assert max(oracle.error(grads[path], expected[path]) for path in grads) < target.tolerance
    assert_identical(params, before)


@pytest.mark.interpreter
def test_columns_of_one_matrix_are_clipped_and_the_others_kept(target):
    whole = randn(target, 6, 12)
    kept = whole[:, 8:].clone()
    assert_clips(
        {"left": whole[:, :4], "even": whole[:, 4:8:2], "odd": whole[:, 5:8:2], "wide": randn(target, 3).double()}
    )
    assert_identical(whole[:, 8:], kept)


@pytest.mark.interpreter
def test_a_skipped_step_leaves_zeros_and_a_missing_or_empty_gradient_is_no_trouble(target):
    params = {"w": randn(target, 4, 6), "bias": randn(target, 4), "unused": randn(target, 3), "empty": randn(target, 0)}
    tx, grads = fx.chain(CLIP, fx.momentum()), clone(params) | {"unused": None}
    state = tx.init(params)
    grads["bias"][1] = torch.nan
    tx.update_(grads, state, params)
    assert not any(x.any() for x in (grads["w"], grads["bias"], *state["momentum"]["m"].values()))
    assert (grads["unused"], state["count"], state["skipped"]) == (None, 0, 1)


def test_the_three_calls_can_take_turns_on_one_state(target):
    tx, params = fx.chain(fx.momentum(0.5, nesterov=False), fx.scale_by_lr(1.0)), {"w": randn(target, 5).zero_()}
    state, grads = tx.init(params), {"w": torch.empty_like(params["w"])}
    for _ in range(2):
        grads["w"].fill_(8.0)
        tx.step_(grads, state, params)
        updates, state = tx.update(grads, state, params)
        tx.update_(grads, state, params)
    # The moments are 8, 12, 14, 15, 15.5 and 15.75.
    assert [x["w"].unique().item() for x in (params, updates, grads)] == [-23, -15.5, -15.75]


def test_autograd_learns_that_the_gradients_changed_and_not_that_the_parameters_did(target):
    params = {"w": randn(target, 4, 6).requires_grad_()}
    tx, grads = fx.adamw_update(0.1), clone(params)
    needs_param, needs_grad = params["w"].square().sum(), (params["w"] * grads["w"]).sum()
    tx.update_(grads, tx.init(params), params)
    needs_param.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        needs_grad.backward()


@pytest.mark.parametrize(
    ("shared", "message"),
    [
        (lambda x: (x[:4], x[:4]), "'a' and 'b' share memory"),
        (lambda x: (x[3:7], x[:4]), "'b' and 'a' share memory"),
        (lambda x: (x[:4], x[7].expand(4)), "'b' has elements that share memory"),
    ],
)
def test_gradients_that_share_memory_are_refused_even_after_a_like_call(target, shared, message):
    assert_clips({"a": randn(target, 4), "b": randn(target, 4)})
    memory = randn(target, 8)
    grads = dict(zip("ab", shared(memory), strict=True))
    state = CLIP.init(clone(grads))
    before = clone((memory, state))
    with pytest.raises(ValueError, match=message):
        CLIP.update_(grads, state)
    assert_identical((memory, state), before)


def test_random_views_are_refused_exactly_when_they_overlap():
    rng, outcomes = random.Random(0), set()

    def span():
        start = rng.randrange(8)
        return slice(start, start + rng.randint(1, 5), rng.randint(1, 3))

    for _ in range(40):
        memory, uses = torch.randn(8, 8), torch.zeros(8, 8)
        boxes = {path: (span(), span()) for path in "abcd"}
        for box in boxes.values():
            uses[box] += 1
        grads = {path: memory[box] for path, box in boxes.items()}
        outcomes.add(overlaps := bool(uses.max() > 1))
        if overlaps:
            with pytest.raises(ValueError, match="share memory"):
                CLIP.update_(grads, CLIP.init(clone(grads)))
        else:
            assert_clips(grads)
    assert outcomes == {False, True}


def test_it_is_refused_under_torch_func():
    with pytest.raises(RuntimeError, match=r"call tx\.update"):
        torch.vmap(lambda grad: CLIP.update_(grad, CLIP.init(grad)))(torch.ones(2, 3))
