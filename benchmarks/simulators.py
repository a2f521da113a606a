"""A short PPO run through each adapter, on the real package's CPU back end, and the device tasks' stepping rates.

python benchmarks/simulators.py tasks sb3 envpool ale maniskill playground

Each name needs its own package installed, and no other.
"""

import argparse
import time

import gymnasium as gym
import numpy as np
import torch

import hotloop as hl
from hotloop.envs.classic import TASKS


def sb3():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    return make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv), hl.PPO(rollout_steps=256), None, 20_000


def envpool():
    import envpool

    return envpool.make("CartPole-v1", env_type="gymnasium", num_envs=8, seed=0), hl.PPO(), None, 40_000


def ale():
    import ale_py

    frames = {"img_height": 42, "img_width": 42, "stack_num": 1, "max_num_frames_per_episode": 800}
    games = ale_py.AtariVectorEnv("road_runner", 8, reward_clipping=False, **frames)
    return games, hl.PPO(rollout_steps=64, epochs=2), None, 30_000


def maniskill():
    import mani_skill.envs  # noqa: F401

    env = gym.make("MS-CartpoleBalance-v1", num_envs=1, obs_mode="state", sim_backend="cpu", render_backend="none")
    return env, hl.PPO(rollout_steps=512), None, 16_000


def playground():
    from mujoco_playground import registry

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax", "episode_length": 200})
    return env, hl.PPO(rollout_steps=64, minibatch_size=256, epochs=4), 32, 100_000


SIMULATORS = {build.__name__: build for build in (sb3, envpool, ale, maniskill, playground)}


def learn(name):
    env, algorithm, num_envs, steps = SIMULATORS[name]()
    rows = []
    options = {"device": "cpu", "log_every": steps // 5, "on_log": rows.append, "progress": False}
    with hl.Trainer(env, algorithm, num_envs=num_envs, **options) as trainer:
        trainer.train(steps)
    returns = ", ".join(f"{row.get('episode_return', np.nan):.0f}" for row in rows)
    print(f"{name}: mean return in each fifth of {steps:,} steps: {returns}", flush=True)


def steps_per_second(env, seconds=1.0):
    """The environment alone, uncaptured, in processor time."""
    action = torch.as_tensor(np.stack([env.action_space.sample() for _ in range(env.num_envs)]))
    env.reset(0)
    steps, began = 0, time.process_time()
    with torch.inference_mode():
        while (spent := time.process_time() - began) < seconds:
            env.step(action)
            steps += env.num_envs
    return steps / spent


def time_tasks():
    for name in TASKS:
        ours = steps_per_second(hl.envs.make_env(name, 4096, "cpu"))
        theirs = steps_per_second(hl.envs.make_env(name.removeprefix("hotloop/"), 8, "cpu"))
        print(f"{name}: {ours:,.0f} steps a second with 4,096, against {theirs:,.0f} with 8 of Gymnasium's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=["tasks", *SIMULATORS])
    torch.set_num_threads(1)
    for name in parser.parse_args().names:
        time_tasks() if name == "tasks" else learn(name)
