"""QK-clip brings each head's largest logit down to the threshold, and touches nothing else."""

import optree
import pytest
import torch

import dmuon_fx as fx
import oracle
from test_rowwise import randn

HEADS, DIM, WIDTH = 4, 3, 10


def separate(kv_heads):
    def project(y):
        return [y(name).unflatten(1, (-1, DIM)) for name in ("q_proj", "k_proj", "v_proj")]

    return {"q_proj": HEADS, "k_proj": kv_heads, "v_proj": kv_heads}, project


def fused(kv_heads):
    def project(y):
        return y("qkv").unflatten(1, (-1, DIM)).split([HEADS, kv_heads, kv_heads], 1)

    return {"qkv": HEADS + 2 * kv_heads}, project


def interleaved(kv_heads):
    def project(y):
        groups = y("qkv").unflatten(1, (kv_heads, -1, DIM))
        return groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]

    return {"qkv": HEADS + 2 * kv_heads}, project


def attention(sizes, device="cpu"):
    shapes = {f"attn.{name}.weight": (heads * DIM, WIDTH) for name, heads in sizes.items()}
    return randn(shapes | {f"attn.{name}.bias": (heads * DIM,) for name, heads in sizes.items()}, device)


@pytest.mark.interpreter
@pytest.mark.parametrize("kv_heads", [4, 2, 1])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (separate, {}),
        (separate, {"key": None}),
        (fused, {"qkv": "qkv"}),
        (interleaved, {"qkv": "qkv", "interleaved": True}),
    ],
)
def test_a_heads_logits_shrink_by_its_own_factor_and_values_stay(target, layout, options, kv_heads):
    sizes, project = layout(kv_heads)
    params, x = attention(sizes, target.device), torch.randn(9, WIDTH, dtype=torch.float64).to(target.device)

    def logits_and_values():
        q, k, v = project(lambda name: x @ params[f"attn.{name}.weight"].double().T + params[f"attn.{name}.bias"])
        return torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(HEADS // kv_heads, 1)), v

    before, values = logits_and_values()
    largest = before.amax((1, 2))
    threshold = largest.median().item()
    tx = fx.qk_clip({"attn": largest}, threshold, head_dim=DIM, **options)
    tx.step_(optree.tree_map(torch.zeros_like, params), tx.init(params), params)
    after, new_values = logits_and_values()
    assert oracle.error(after, before * (threshold / largest).clamp(max=1)[:, None, None]) < 1e-6
    assert torch.equal(new_values, values)
    assert ("on kernels" in tx.explain(params)) == (target.backend != "torch")
    assert "on torch operations" not in tx.explain(params)


@pytest.mark.interpreter
def test_it_scales_the_stepped_weights_from_live_logits_and_keeps_no_state(target):
    params, logits = attention({"q_proj": HEADS, "k_proj": HEADS}, target.device), torch.zeros(HEADS).to(target.device)
    muon = fx.muon(0.1, weight_decay=0.1, matrices={"*q_proj.weight": fx.RowBlocks(5, 7)})
    tx, state = fx.chain(muon, fx.qk_clip({"attn": logits}, head_dim=DIM)), muon.init(params)
    grads = optree.tree_map(torch.randn_like, params)
    plain = muon.update(grads, state, params)[0]
    logits.copy_(torch.tensor([100.0, torch.nan, torch.inf, -500.0]))
    torch.testing.assert_close(tx.update(grads, state, params)[0], plain, rtol=0, atol=0)

    logits[1] = 400
    expected = fx.apply_updates(params, plain)
    for value in expected.values():
        value[DIM : 2 * DIM] /= 2
    tx.step_(grads, state, params)
    torch.testing.assert_close(params, expected)
    tx.step_(optree.tree_map(lambda x: x * torch.nan, grads), state, params)
    torch.testing.assert_close(params, expected)


def test_a_replaced_tensor_of_logits_is_read(target):
    params = attention({"q_proj": HEADS, "k_proj": HEADS}, target.device)
    max_logits = {"attn": torch.zeros(HEADS, device=target.device)}
    tx, zeros = fx.qk_clip(max_logits, head_dim=DIM), optree.tree_map(torch.zeros_like, params)
    state, expected = tx.init(params), optree.tree_map(lambda x: x / 2, params)
    tx.step_(zeros, state, params)
    max_logits["attn"] = torch.full((HEADS,), 400.0, device=target.device)
    tx.step_(zeros, state, params)
    torch.testing.assert_close(params, expected)


def test_the_optimizer_clips_torchs_attention_behind_wrappers_and_in_bfloat16(target):
    model = torch.nn.ModuleDict({"attn": torch.nn.MultiheadAttention(8, 2)}).to(target.device, torch.bfloat16)
    weight, logits = model.attn.in_proj_weight, torch.zeros(2)
    clip = fx.qk_clip({"module._orig_mod.attn": logits}, head_dim=4, qkv="in_proj")
    opt = fx.Optimizer(model.named_parameters("module._orig_mod"), fx.chain(fx.muon(0.0), clip))
    expected = weight.detach() * torch.tensor([1, 0.5, 1, 0.5, 1, 1]).repeat_interleave(4)[:, None].to(weight)
    weight.grad, logits[1] = torch.randn_like(weight), 400
    opt.step()
    assert torch.equal(weight, expected)


def test_a_frozen_key_leaves_the_whole_factor_to_the_query():
    params = {"attn.q_proj": torch.ones(2, 2), "attn.k_proj": None}
    tx = fx.qk_clip({"attn": torch.tensor([400.0])}, head_dim=2)
    tx.step_(params | {"attn.q_proj": torch.zeros(2, 2)}, tx.init(params), params)
    assert (params["attn.q_proj"] == 0.25).all()


def test_logits_can_be_batched_differentiated_and_compiled_and_a_rebuilt_chain_keeps_its_plan():
    params = optree.tree_map(torch.Tensor.double, attention({"q_proj": HEADS, "k_proj": HEADS}))
    logits = torch.tensor([[50.0, 200, 300, 0], [150, 20, 110, 400]], dtype=torch.float64)

    def build(logits):
        return fx.chain(fx.scale_by_lr(0.1), fx.qk_clip({"attn": logits}, head_dim=DIM))

    def step(logits):
        return build(logits).update(params, state, params)[0]["attn.q_proj.weight"]

    state = build(logits[0]).init(params)
    assert build(logits[0]).plan(params) is build(logits[1]).plan(params)
    expected = torch.stack([step(row) for row in logits])
    torch.testing.assert_close(torch.vmap(step)(logits), expected)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.stack([compiled(row) for row in logits]), expected)
    assert torch.autograd.gradcheck(step, logits[0].requires_grad_())


def clip(heads=HEADS, module="attn", **options):
    return fx.qk_clip({module: torch.zeros(heads)}, **{"head_dim": DIM, **options})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: clip(module="atn"), r"finds no leaf 'atn\.q_proj\.weight'"),
        (lambda: clip(heads=2), "call for 6 rows"),
        (lambda: clip(heads=(2, HEADS)), r"shape \[heads\]"),
        (lambda: clip(qkv="q_proj"), "call for 18 or 24 or 36 rows"),
        (lambda: clip(threshold=-1), "at least 0"),
        (lambda: fx.chain(clip(), fx.muon(0.1)), "Put qk_clip last"),
        (lambda: fx.partition({"muon": clip(), "adamw": fx.chain()}, fx.muon_labels), "bias', which takes another"),
    ],
)
def test_a_wrong_description_or_place_in_the_chain_is_refused_at_init(build, message):
    with pytest.raises(ValueError, match=message):
        build().init(attention({"q_proj": HEADS, "k_proj": HEADS}))


def test_update_needs_the_parameters():
    params = attention({"q_proj": HEADS, "k_proj": HEADS})
    with pytest.raises(ValueError, match="'qk_clip' needs the parameter"):
        clip().update(params, clip().init(params))
