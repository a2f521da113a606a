import tomllib
from pathlib import Path

import pytest

import hotloop as hl

CONFIG = """# A short run.
algorithm = "ppo"
env = "CartPole-v1"
steps = 1.6e1
seeds = [1, 2]
episodes = 0
run_dir = 'my [run] é'

[settings]
hidden = [8]
gamma = 1
epochs = 1
rollout_steps = 2
minibatch_size = 4
sequence_length = 2
max_grad_norm = "None"
lr_decay = false
"""


def test_flags_override_a_file_that_was_saved_on_windows(cli):
    Path("a.toml").write_text(CONFIG, "utf-8-sig", newline="\r\n")
    # --recurrent with this minibatch is valid only beside the file's sequence_length.
    cli("train --config a.toml --seed 0 --lr-decay --gamma=0.99 --recurrent --minibatch_size 8")
    record = tomllib.loads(Path("my [run] é/run.toml").read_text("utf-8"))
    assert (record["steps"], record["seed"]) == (16, 0)
    policy = hl.load_policy("my [run] é/checkpoint")
    kept = {"hidden": (8,), "epochs": 1, "rollout_steps": 2, "sequence_length": 2, "max_grad_norm": None}
    assert policy.algorithm == hl.PPO(**kept, recurrent=True, minibatch_size=8).resolved(policy.task.spec())


def test_the_record_of_a_run_from_python_is_a_config_too(cli):
    with hl.Trainer("CartPole-v1", hl.DQN(hidden=(4,)), run_dir="first", seed=2) as trainer:
        trainer.train(3)
    cli("train --config first/run.toml --run-dir second --episodes 0")
    assert hl.load_policy("second/checkpoint").value([0.0] * 4) == trainer.policy.value([0.0] * 4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("num-envs = 2", "'num_envs'"),
        ("[setings]", "'settings'"),
        ("[settings]\nlearning_rate = 0.1", "'lr'"),
        ("lr = 0.1", "below the line [settings]"),
        ("[settings]\nsteps = 1", "above the line [settings]"),
        ("settings = 3", "must be a table"),
        ('steps = "10"', "steps must be a whole number"),
        ("steps = 1.5", "steps must be a whole number"),
        ('run_dir = ""', "must be a path"),
        ("compile = 1", "true or false"),
        ('precision = "half"', "bfloat16"),
        ("[settings]\nhidden = 64", "a list"),
        ('[settings]\nencoder = "os.system"', "encoder"),
        ('algorithm = "ppo"', "for ppo"),
        ('dataset = "C:\\Users\\me"', "single quotes"),
        ("\nsteps 5", "line 2"),
        ("a = " + "[\n" * 5_000, "not TOML"),
        ("a" + ".a" * 1_000 + " = 1", "2,000"),
        ("\n" * 40_000, "32,768"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_named_with_the_remedy(refusal, text, cause):
    Path("my [file].toml").write_text(text)
    message = refusal("train dqn CartPole-v1 --config 'my [file].toml'")
    assert cause in message and "my [file].toml" in message


def test_a_file_that_is_absent_or_not_utf8_or_has_no_algorithm(refusal):
    assert "No such file" in refusal("train --config a.toml")
    Path("a.toml").write_text(CONFIG, "utf-16")
    assert "as UTF-8" in refusal("train --config a.toml")
    Path("a.toml").write_text("steps = 1")
    assert 'algorithm = "dqn"' in refusal("train --config a.toml")
