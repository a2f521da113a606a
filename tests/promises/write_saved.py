"""Writes the files that every later version must open, into the folder given, and what they should give.

Run it once for each format version, with the code that writes that version. Files that are there already are kept.
"""

import json
import sys
from pathlib import Path

from safetensors.torch import save_file
from saved_runs import RUNS, observation, weights_after_one_more_update

import hotloop as hl

OPTIONS = {"device": "cpu", "progress": False}


def write(run, folder, dataset):
    options = {
        "dataset": dataset if run.has_dataset else None,
        "num_envs": run.num_envs,
        "total_steps": 2 * run.steps - 4,
    }
    trainer = hl.Trainer(run.env, run.algorithm, **options, **OPTIONS)
    if run.has_dataset and run.algorithm.abilities(has_rewards=True).pretrains:
        trainer.pretrain(5)
    trainer.train(run.steps)
    trainer.save(folder / "checkpoint")
    trainer.policy.save(folder / "policy")


def main(folder):
    if not (folder / "dataset").exists():
        hl.record(lambda obs: -obs[2:], "Pendulum-v1", 1).save(folder / "dataset")
    dataset = hl.load_dataset(folder / "dataset")
    expected = {"dataset": {"transitions": len(dataset), "return": float(dataset.episode_returns[0])}}
    for name, run in RUNS.items():
        if not (folder / name).exists():
            write(run, folder / name, dataset)
        code = {"env": run.env, "algorithm": run.algorithm} if run.holds_code else {}
        trainer = hl.Trainer.load(folder / name / "checkpoint", **code, **OPTIONS)
        policy, obs = trainer.policy.with_options(), observation(trainer.policy)
        expected[name] = {"updates": trainer.updates, "value": policy.value(obs), "action": policy.act(obs).tolist()}
        save_file(weights_after_one_more_update(trainer), folder / name / "resumed.safetensors")
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
