"""Writes the files that every later version must open, into the folder given. Run it once for each format version."""

import json
import sys
from pathlib import Path

from toys import small_dqn, small_fmq, small_mpc, small_ppo, trainer

import hotloop as hl

OBSERVATIONS = {"hotloop/CartPole-v1": [0.1, -0.2, 0.05, 0.3], "hotloop/Pendulum-v1": [0.6, 0.8, -1.0]}
AGENTS = {
    "dqn": ("hotloop/CartPole-v1", small_dqn(hidden=(4,), capacity=30, frame_stack=2)),
    "ppo": ("hotloop/Pendulum-v1", small_ppo(hidden=(4,), recurrent=True, memory_size=4)),
    "fmq": ("hotloop/Pendulum-v1", small_fmq(hidden=(4,), capacity=30, chunk=2)),
    "mpc": ("hotloop/Pendulum-v1", small_mpc(hidden=(4,), capacity=30)),
}


def fingerprint(agent):
    """Any tensor that failed to load would change it."""
    return sum(tensor.double().abs().sum().log1p().item() for tensor in agent.state_dict().values())


def main(folder):
    demonstrations = hl.record(lambda obs: -obs[2:], "Pendulum-v1", 1)
    demonstrations.save(folder / "dataset")
    expected = {"dataset": {"transitions": len(demonstrations), "return": float(demonstrations.episode_returns[0])}}
    for name, (env, algorithm) in AGENTS.items():
        run = trainer(env, algorithm, dataset=demonstrations if name == "fmq" else None, num_envs=2, total_steps=80)
        if name == "fmq":
            run.pretrain(5)
        run.train(42)
        run.save(folder / name / "checkpoint")
        run.policy.save(folder / name / "policy")
        obs, totals = OBSERVATIONS[env], {"updates": run.updates, "fingerprint": fingerprint(run.agent)}
        expected[name] = totals | {"obs": obs, "value": run.policy.value(obs), "action": run.policy.act(obs).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
