"""The flags for PPO as robot simulators use it, and for figures from info."""

import tomllib
from pathlib import Path

import pytest
from toys import assert_same, trainer

import hotloop as hl
from hotloop.io.archive import Archive

SHORT = "--num-envs 2 --rollout-steps 4 --epochs 1 --hidden 4 --episodes 0 --checkpoint-every 0 --no-tensorboard"
SHORT += " --no-capture"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--preset rsl-rl", {"activation": "elu", "adaptive_kl": 0.01, "minibatches": 4}),
        ("--preset rsl_rl --adaptive-kl None --minibatch-size 4 --activation relu", {"adaptive_kl": "None"}),
    ],
)
def test_a_run_is_resumed_and_replayed_with_its_settings(cli, flags, expected):
    line = f"train ppo hotloop/Pendulum-v1 {SHORT} {flags} --steps 16"
    cli(f"{line} --run-dir a")
    assert expected.items() <= tomllib.loads(Path("a/run.toml").read_text())["settings"].items()
    cli("train --config a/run.toml --seeds 0 1 --run-dir b")
    assert_same(*(Archive(folder).read("policy") for folder in ("a", "b/seed-0")))
    for again in (f"{line} --resume --run-dir a", "train --resume --run-dir b --steps 24"):
        assert "Going on with" not in cli(again).err


def test_keys_of_info_are_logged_after_a_resume_too(cli, forget):
    cli(f"train ppo my_envs:Reach-v0 {SHORT} --minibatches 1 --steps 8 --log-info count --run-dir a")
    cli("train my_envs:Reach-v0 --resume --run-dir a --steps 16")
    log = hl.load_metrics("a")
    assert (log["info/count"].tolist(), log["final_info/count"].tolist()) == ([2.5, 2.5], [4, 4])


def test_a_rate_that_was_a_function_is_asked_for_but_not_needed_to_play(cli, refusal):
    settings = hl.PPO(lr=lambda progress: 0.1, rollout_steps=4, minibatch_size=8, hidden=(4,), epochs=1)
    with trainer("hotloop/CartPole-v1", settings, num_envs=2, run_dir="a", checkpoint_every=8) as run:
        run.train(8)
    cli("eval a --episodes 1")
    for line in ("train --config a/run.toml", "train --resume --run-dir a"):
        assert "lr was code of your own" in refusal(line)
        cli(f"{line} --lr 0.5 --no-lr-decay --steps 16 --episodes 0")
    assert hl.load_metrics("a")["lr"][-1] == 0.5


@pytest.mark.parametrize("size", [4, 128])
def test_a_count_and_a_size_of_minibatches_are_refused_together(refusal, size):
    assert "Give only one" in refusal(f"train ppo hotloop/CartPole-v1 {SHORT} --minibatches 2 --minibatch-size {size}")


def test_a_resumed_run_may_go_from_a_size_of_minibatches_to_a_count(cli):
    cli(f"train ppo hotloop/CartPole-v1 {SHORT} --minibatches None --minibatch-size 4 --steps 8 --run-dir a")
    assert "minibatches = 1" in cli("train --resume --run-dir a --steps 16 --minibatches 1 --minibatch-size 128").err
