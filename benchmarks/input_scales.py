"""Whether each agent learns when its observations are badly scaled.

The task shows a signal in -1..1, and pays for an action of the same sign. Each figure is the share of right actions.
"""

import argparse

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

import hotloop as hl

# Each gives an observation from the signal and an unrelated number, which are both in -1..1.
SENSORS = {
    "plain": lambda signal, other: (signal, other),
    "beside 100,000": lambda signal, other: (signal, 1e5 + 1e3 * other),
    "on top of 100,000": lambda signal, other: (1e5 + signal, other),
    "times 0.02": lambda signal, other: (0.02 * signal, other),
    "times 1e-7": lambda signal, other: (1e-7 * signal, other),
}
AGENTS = {
    "dqn": (hl.DQN(), True, 3000),
    "ppo": (hl.PPO(), True, 4096),
    "sac": (hl.SAC(hidden=(64, 64), learning_starts=400), False, 1000),
    "flash": (hl.SAC.flash(hidden=(32,), lr=3e-3, batch_size=128, learning_starts=400), False, 1000),
    "fmq": (hl.FMQ(hidden=(64, 64), learning_starts=400), False, 1000),
    "mpc": (hl.MPC(horizon=1), False, 504),
}


def task(sensor, is_discrete):
    class Sign(hl.envs.DeviceTask):
        observation_space, time_limit, start_noise = Box(-np.inf, np.inf, (2,)), 1, 2
        action_space = Discrete(2) if is_discrete else Box(-1, 1, (1,))

        def start(self, noise):
            return 2 * noise - 1

        def advance(self, state, action):
            push = 2.0 * action - 1 if is_discrete else action[:, 0]
            return state, push * state[:, 0].sign(), torch.ones_like(push, dtype=torch.bool)

        def observe(self, state):
            return torch.stack(sensor(*state.unbind(1)), 1)

    return Sign


def share_right(agent, sensor, seed):
    algorithm, is_discrete, steps = AGENTS[agent]
    with hl.Trainer(task(sensor, is_discrete), algorithm, num_envs=8, seed=seed, progress=False) as trainer:
        trainer.train(steps)
        return float(np.mean(trainer.evaluate(500).returns > 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="+", choices=AGENTS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"| Agent | {' | '.join(SENSORS)} |")
    for agent in args.agents:
        shares = (f"{share_right(agent, sensor, args.seed):.0%}" for sensor in SENSORS.values())
        print(f"| {agent} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()
