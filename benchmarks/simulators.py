"""How fast the tasks on the device step, beside Gymnasium's own. adapters.py checks the other simulators."""

import time

import numpy as np
import torch

import hotloop as hl
from hotloop.envs.classic import TASKS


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


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in TASKS:
        ours = steps_per_second(hl.envs.make_env(name, 4096, "cpu"))
        theirs = steps_per_second(hl.envs.make_env(name.removeprefix("hotloop/"), 8, "cpu"))
        print(f"{name}: {ours:,.0f} steps a second with 4,096, against {theirs:,.0f} with 8 of Gymnasium's")
