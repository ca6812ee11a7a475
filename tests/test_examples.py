"""The examples do what they say."""

import math

import pytest
import torch

import dmuon_fx as fx
import oracle
from examples import ensemble, lion, meta_gradient, train_gpt
from examples.dion2 import dion2
from examples.soap import soap
from trees import clone, random_like

TINY = ["--width=32", "--layers=1", "--context=16", "--batch=16", "--steps=60", "--lr=1e-2"]


def test_the_gpt_learns_python_better_with_muon_than_with_adamw(target, capsys):
    flags = [*TINY, "--width=64", f"--device={target.device}"]
    muon = train_gpt.main(flags)
    assert f"validation loss: {muon:.4f}" in capsys.readouterr().out
    assert muon < train_gpt.main([*flags, "--optimizer=adamw"]) < 0.6 * math.log(256)


def test_the_gpt_learns_a_given_file_the_same_way_twice(tmp_path):
    (tmp_path / "text").write_text("naïve text repeats. " * 200, encoding="utf-8")
    first, second = (train_gpt.main([str(tmp_path / "text"), *TINY, "--device=cpu", "--quiet"]) for _ in range(2))
    assert first == second < 1.0


def test_no_validation_row_is_trained_on(tmp_path):
    (tmp_path / "text").write_text("".join(f"{i:05}" for i in range(1000)))
    train, validation = ({bytes(row.tolist()) for row in rows} for rows in train_gpt.load_rows(tmp_path / "text", 4))
    assert (len(train), len(validation), len(train | validation)) == (950, 50, 1000)


@pytest.mark.parametrize(("flag", "message"), [("absent.txt", "no file"), ("--width=50", "multiple of 32")])
def test_the_gpt_refuses_bad_arguments(flag, message, capsys):
    with pytest.raises(SystemExit):
        train_gpt.main([flag])
    assert message in capsys.readouterr().err


def test_the_gpt_refuses_a_text_too_short_to_validate_on(tmp_path):
    (tmp_path / "text").write_text("short")
    with pytest.raises(SystemExit, match="5 bytes"):
        train_gpt.main([str(tmp_path / "text")])


def test_ensemble_members_learn_at_their_own_rates():
    losses = ensemble.main(steps=30)
    assert torch.equal(losses.argsort(descending=True), torch.arange(4))


def test_the_meta_gradient_finds_a_better_learning_rate():
    losses = meta_gradient.main(rounds=12)
    assert losses[-1] < losses[0] / 4


def test_lion_passes_its_own_tests():
    lion.test_lion_keeps_the_contract()
    lion.test_lion_follows_its_momentum_against_a_small_gradient()


def soap_loop(grads):
    """The directions for one matrix."""
    bases, grams, m, v = [torch.eye(size, dtype=torch.float64) for size in grads[0].shape], [0, 0], 0, 0
    for t, g in enumerate(grads, 1):
        rotation = torch.kron(*(q.contiguous() for q in bases))  # of the matrix as one vector
        m, v = 0.9 * m + 0.1 * g.flatten(), 0.8 * v + 0.2 * (g.flatten() @ rotation) ** 2
        yield (rotation @ (m @ rotation / (1 - 0.9**t) / ((v / (1 - 0.8**t)).sqrt() + 1e-8))).view_as(g)
        for side, x in enumerate([g, g.T]):
            gram = grams[side] = 0.8 * grams[side] + 0.2 * x @ x.T
            bases[side] = torch.linalg.qr((gram + 0.01 * gram.trace() / len(x) * torch.eye(len(x))) @ bases[side]).Q


def dion2_loop(grads):
    m = torch.zeros_like(grads[0])
    for g in grads:
        m += g
        rows = sorted(range(len(m)), key=lambda row: -m[row].abs().sum())[: math.ceil(len(m) / 4)]
        direction = torch.zeros_like(m)
        direction[rows] = oracle.polar(m[rows], fx.HALLEY)
        m[rows] *= 0.9
        yield oracle.shape_scale("spectral", *m.shape) * direction


MATRIXWISE = {
    "soap": (soap(0.1, betas=(0.9, 0.8), weight_decay=0.2), soap_loop),
    "dion2": (dion2(0.1, momentum=0.9, weight_decay=0.2), dion2_loop),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("name", MATRIXWISE)
def test_a_matrixwise_example_equals_a_plain_loop(name, dtype, target):
    tx, loop = MATRIXWISE[name]
    shapes = {"wide": (6, 9), "twin": (6, 9), "tall": (12, 4)}
    params = {path: torch.randn(shape, dtype=dtype).to(target.device) for path, shape in shapes.items()}
    state, history = tx.init(params), [random_like(params) for _ in range(5)]
    loops = {path: loop([grads[path].cpu().double() for grads in history]) for path in params}
    for grads in history:
        before = clone(params)
        tx.step_(grads, state, params)
        for path, old in before.items():
            expected = -0.1 * (next(loops[path]) + 0.2 * old.cpu().double())
            assert oracle.error(params[path] - old, expected) < (1e-6 if dtype == torch.float64 else target.tolerance)


@pytest.mark.parametrize("name", MATRIXWISE)
def test_a_matrixwise_example_keeps_the_contract(name):
    fx.testing.check_transform(MATRIXWISE[name][0])


def test_soaps_bases_become_eigenvectors():
    tx, grads = soap(0.1), {"w": oracle.with_spectrum(3, 3, [4, 2, 1])}
    state = tx.init(grads)
    for _ in range(30):
        _, state = tx.update(grads, state)
    rotated = state["soap"]["q_left"]["w"][0].T @ grads["w"] @ state["soap"]["q_right"]["w"][0]
    assert oracle.error(rotated.abs(), torch.tensor([4.0, 2, 1]).diag()) < 1e-9
