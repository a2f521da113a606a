"""Writes the files that every later version must open, into the folder given, and what they should give.

Run it for each format version, with the code that writes that version. What is there already is kept as it is, and so
are its expected values.
"""

import contextlib
import json
import sys
from pathlib import Path

from gymnasium.spaces import Box
from safetensors.torch import save_file
from saved_runs import (
    COMMANDS,
    LEARNER,
    POLICY_OPTIONS,
    RUNS,
    drive,
    observation,
    three_actions,
    weights_after_one_more_update,
    weights_of,
)

import hotloop as hl
from hotloop import cli

OPTIONS = {"device": "cpu", "progress": False}


def write_dataset(folder):
    hl.record(lambda obs: -obs[2:], "Pendulum-v1", 1).save(folder)
    dataset = hl.load_dataset(folder)
    return {"transitions": len(dataset), "return": float(dataset.episode_returns[0])}


def write_run(folder):
    run, short = RUNS[folder.name], {"max_episode_steps": 5}
    options = {
        "dataset": hl.load_dataset(folder.parent / "dataset") if run.has_dataset else None,
        "validation": hl.record(lambda obs: obs[:1], "Pendulum-v1", 1, env_kwargs=short) if run.is_validated else None,
        "num_envs": run.num_envs,
        **({"total_steps": 2 * run.steps - 4} if run.steps else {"pretrain_updates": 10}),
    }
    trainer = hl.Trainer(run.env, run.algorithm, **options, **run.options, **OPTIONS)
    if run.has_dataset and run.algorithm.abilities(has_rewards=True).pretrains:
        trainer.pretrain(5)
    if run.steps:
        trainer.train(run.steps)
    trainer.save(folder / "checkpoint")
    trainer.policy.save(folder / "policy")

    code = {"env": run.env, "algorithm": run.algorithm} if run.holds_code else {}
    trainer = hl.Trainer.load(folder / "checkpoint", **code, **OPTIONS)
    policy, obs = trainer.policy.with_options(), observation(trainer.policy)
    value = {"value": policy.value(obs)} if run.steps else {}  # an imitator has no critic
    expected = {"updates": trainer.updates, **value, "action": policy.act(obs).tolist()}
    save_file(weights_after_one_more_update(trainer), folder / "resumed.safetensors")
    return expected


def write_learner(folder):
    """It is saved in the middle of an episode and of a chunk. The expected values are those of the unbroken run."""
    learner = hl.Learner(Box(-1, 1, (3,)), Box(-2, 2, (1,)), LEARNER, max_backlog=9, **OPTIONS)
    drive(learner, 25)
    learner.save(folder / "saved")
    expected = {"steps": learner.steps, "updates": learner.updates, "actions": drive(learner, 4)}
    save_file(weights_of(learner.agent), folder / "resumed.safetensors")
    return expected


def write_policy_with_options(folder):
    policy = hl.load_policy(folder.parent / "learner/saved", device="cpu").with_options(**POLICY_OPTIONS)
    policy.save(folder)
    return {"actions": three_actions(policy)}


def write_command_line(folder):
    """The commands name their folders by relative paths, so that no file holds a path of this machine."""
    folder.mkdir()
    with contextlib.chdir(folder):
        for name, command in COMMANDS.items():
            assert cli.main(command.split()) == 0
            assert cli.main(["table", name, "--out", f"{name}.csv"]) == 0
        tables = {name: Path(f"{name}.csv").read_text().splitlines() for name in COMMANDS}
    for file in [*folder.glob("*.csv"), *folder.rglob(".lock"), *folder.rglob("output.log")]:
        file.unlink()
    return tables


WRITERS = {
    "dataset": write_dataset,
    **dict.fromkeys(RUNS, write_run),
    "learner": write_learner,
    "policy-with-options": write_policy_with_options,
    "command-line": write_command_line,
}


def main(folder):
    file = folder / "expected.json"
    expected = json.loads(file.read_text()) if file.exists() else {}
    for name, write in WRITERS.items():
        if not (folder / name).exists():
            expected[name] = write(folder / name)
            file.write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
