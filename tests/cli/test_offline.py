"""Cloning, offline DQN and validation, from the command line."""

import tomllib
from pathlib import Path

import h5py
import numpy as np
import pytest
from toys import random_play

import hotloop as hl

SMALL = "--hidden 8 --batch-size 4 --log-every 2 --episodes 1 --checkpoint-every 0 --no-tensorboard"


@pytest.fixture(autouse=True)
def datasets(in_an_empty_folder, monkeypatch):
    monkeypatch.setattr("hotloop.cli.recipe.PRETRAIN_UPDATES", 4)
    for name, part in zip(("train", "held"), random_play("CartPole-v1", 6).split(0.7), strict=True):
        part.save(name)


def test_a_share_is_held_out_and_the_run_resumes_and_repeats_with_it(cli, refusal):
    cli(f"train bc CartPole-v1 --dataset train --validation-share 0.25 --no-lr-decay --run-dir run {SMALL}")
    held_out, rest = hl.load_dataset("train").split(0.25)
    run = hl.Trainer.load("run")
    assert (len(run.agent.dataset), len(run._validation.store)) == (len(rest), len(held_out))
    cli("train --resume --run-dir run --pretrain-updates 8")
    cli("train --config run/run.toml --run-dir again")
    first, second = (hl.load_metrics(folder)["validation_loss"].tolist() for folder in ("run", "again"))
    assert len(first) == 4 and first == second
    assert "return" in cli("eval run/best --episodes 1").out
    assert "validation_share = 0.25" in refusal("train --resume --run-dir run --validation-share 0.5")


def test_a_second_file_is_validated_on_and_is_not_needed_to_resume(cli):
    cli(f"train bc --dataset train --validation held --run-dir run {SMALL}")
    assert tomllib.loads(Path("run/run.toml").read_text())["validation"] == str(Path("held").absolute())
    held_out = len(hl.load_dataset("held"))
    Path("held").rename("gone")
    cli("train --resume --run-dir run --pretrain-updates 6")
    assert len(hl.Trainer.load("run")._validation.store) == held_out
    assert np.isfinite(hl.load_metrics("run")["validation_loss"]).tolist() == [True] * 3


def test_robomimics_masks_give_both_parts(cli):
    with h5py.File("lift.hdf5", "w") as file:
        for number, steps in enumerate((5, 7)):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"], demo["rewards"], demo["dones"] = np.zeros((steps, 2)), np.zeros(steps), np.zeros(steps)
            demo["obs/arm"], demo["next_obs/arm"] = np.ones((2, steps, 3))
        file["mask/train"], file["mask/valid"] = [b"demo_0"], [b"demo_1"]
    cli(f"train bc --dataset lift.hdf5 --subset train --validation-subset valid --run-dir run {SMALL}")
    run = hl.Trainer.load("run")
    assert (len(run.agent.dataset), len(run._validation.store)) == (5, 7)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("bc CartPole-v1", "BC only imitates. Give --dataset"),
        ("bc CartPole-v1 --dataset train --steps 5", "can only imitate"),
        ("dqn CartPole-v1 --validation held", "--validation applies to a dataset"),
        ("dqn CartPole-v1 --dataset train --validation held", "this run has none"),
        ("dqn --dataset train --validation held", "DQN has no validation loss"),
        ("bc --dataset train --validation held --validation-share 0.1", "Leave one out"),
        ("bc --dataset train --validation-subset valid", "would also learn from"),
        ("bc --dataset train --validation-share 0", "leaves one part empty"),
    ],
)
def test_refusals(refusal, flags, cause):
    assert cause in refusal(f"train {flags}")


@pytest.mark.parametrize(
    ("flags", "done"),
    [
        ("", (4, 0)),
        ("hotloop/CartPole-v1 --steps 0", (4, 0)),
        ("hotloop/CartPole-v1 --steps 20", (0, 20)),
        ("hotloop/CartPole-v1 --steps 20 --pretrain-updates 3", (3, 20)),
    ],
)
def test_dqn_pretrains_if_it_takes_no_steps_or_is_asked_to(cli, flags, done):
    cli(f"train dqn {flags} --dataset train --learning-starts 8 --capacity 50 --run-dir run {SMALL}")
    cli("train --resume --run-dir run")
    run = hl.Trainer.load("run")
    assert (run.pretrained, run.steps) == done


def test_a_preset_gives_other_defaults_which_flags_change_and_a_resumed_run_keeps(cli, refusal):
    random_play().save("swings")
    cli(f"train fmq Pendulum-v1 --preset imitation --dataset swings --chunk 6 --history 1 --run-dir run {SMALL}")
    cli("train --resume --run-dir run --pretrain-updates 6")
    cli("train --config run/run.toml --run-dir again")
    for folder in ("run", "again"):
        s = hl.load_policy(folder).algorithm
        assert (s.network, s.chunk, s.execute, s.history, s.critics) == ("residual", 6, 3, 1, 0)
    cli(
        f"train fmq Pendulum-v1 --preset imitation --critics 2 --start-from run --chunk 6 --history 1 --steps 3 {SMALL}"
    )
    assert "Choose imitation or published" in refusal("train fmq Pendulum-v1 --preset build")
    assert "Leave it out" in refusal("train dqn CartPole-v1 --preset flash")
