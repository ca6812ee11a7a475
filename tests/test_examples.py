"""The examples do what they say."""

import math

import pytest
import torch

from examples import ensemble, lion, meta_gradient, train_gpt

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
