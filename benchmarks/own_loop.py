"""How long `Learner.act` takes while the learner is idle, and while it learns in the background.

A loop with a fixed pace takes turns between two learners. One has no update due. The other is given more updates
than it can make at that pace, and only calls during which it is at work count. This needs two quiet cores.
"""

import argparse
import time
from dataclasses import replace

import gymnasium as gym
import numpy as np
import psutil
import torch
from timing import machine

import hotloop as hl
from hotloop.training.right_of_way import RightOfWay

CASES = {
    "SAC": ("Pendulum-v1", hl.SAC()),
    "DQN": ("CartPole-v1", hl.DQN()),
    "FMQ": ("Pendulum-v1", hl.FMQ(trials=True)),
}
WARM_UP_STEPS, STEPS_PER_ROUND, TARGET = 25, 100, 3


class PacedLoop:
    def __init__(self, env_id, algorithm, device):
        self.env = gym.make(env_id)
        spaces = self.env.observation_space, self.env.action_space
        self.learner = hl.Learner(*spaces, algorithm, background=True, device=device, progress=False)
        self.obs, self.times = self.env.reset(seed=0)[0], []
        self.run(WARM_UP_STEPS, 0)
        self.times.clear()

    def run(self, steps, period):
        """Notes for each step how late the loop woke, the seconds of `act` and `add`, and whether work was waiting."""
        for _ in range(steps):
            tick = time.perf_counter() + period
            time.sleep(period)
            woken = time.perf_counter()
            action = self.learner.act(self.obs)
            acted, is_busy = time.perf_counter(), self.learner.backlog > 0
            next_obs, reward, terminated, truncated, _ = self.env.step(action)
            stepped = time.perf_counter()
            self.learner.add(self.obs, action, reward, next_obs, terminated, truncated)
            self.times.append((woken - tick, acted - woken, time.perf_counter() - stepped, is_busy))
            self.obs = self.env.reset()[0] if terminated or truncated else next_obs
        self.learner.wait()


def seconds_per_update(env_id, algorithm, device):
    loop = PacedLoop(env_id, replace(algorithm, learning_starts=10, updates_per_step=4.0), device)
    with loop.learner:
        start = time.perf_counter()
        loop.run(15, 0)
        return (time.perf_counter() - start) / 60


def measure(name, device, period, rounds):
    env_id, algorithm = CASES[name]
    updates_per_step = (1.5 if device == "cpu" else 5) * period / seconds_per_update(env_id, algorithm, device)
    idle = PacedLoop(env_id, replace(algorithm, learning_starts=10**9), device)
    busy = PacedLoop(env_id, replace(algorithm, learning_starts=10, updates_per_step=updates_per_step), device)
    with idle.learner, busy.learner:
        for _ in range(rounds):
            idle.run(STEPS_PER_ROUND, period)
            busy.run(STEPS_PER_ROUND, period)
    idle_median, idle_99 = 1e6 * np.percentile(np.array(idle.times)[:, 1], [50, 99])
    at_work = [times for *times, is_busy in busy.times if is_busy]
    median, (late_99, act_99, add_99) = 1e6 * np.percentile(at_work, [50, 99], axis=0)
    print(
        f"| {name} | {idle_median:,.0f} | {idle_99:,.0f} | {median[1]:,.0f} | {act_99:,.0f} "
        f"| {act_99 / idle_median:.1f} | {add_99:,.0f} | {late_99:,.0f} | {len(at_work)} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--period", type=float, default=0.005, help="seconds for which the loop sleeps at each step")
    parser.add_argument("--rounds", type=int, default=6, help=f"of {STEPS_PER_ROUND} steps for each learner")
    parser.add_argument("--plain-thread", action="store_true", help="the background does not stand back for act")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.plain_thread:
        RightOfWay.respect = lambda self: None
    print(f"{machine(arguments.device)}. Other programs use {psutil.cpu_percent(0.5):.0f}% of the processor.")
    print(f"Times are in microseconds. The target for the ratio is at most {TARGET}.\n")
    print("| Agent | Idle median | Idle 99% | Learning median | Learning 99% | Ratio to idle median ", end="")
    print("| `add` 99% | Woken late 99% | Calls during work |\n" + "|---" * 9 + "|")
    for case in arguments.cases:
        measure(case, arguments.device, arguments.period, arguments.rounds)
