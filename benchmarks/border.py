"""What the check of every step's values costs, at the settings of `end_to_end.py`.

One trainer takes turns with the check and without it, on one thread.
"""

import statistics
import time
from contextlib import nullcontext
from unittest import mock

import torch
from end_to_end import ENV, RUN, our_dqn, our_ppo
from timing import machine

import hotloop as hl
from hotloop.envs.border import Border

ROUNDS = 151


def seconds(trainer, steps, checks):
    with nullcontext() if checks else mock.patch.object(Border, "is_clean", lambda *_: True):
        start = time.process_time()
        trainer.train(steps)
        return time.process_time() - start


def added_time(settings, steps, compiled):
    trainer = hl.Trainer(ENV, settings, total_steps=RUN, compile=compiled, device="cpu", progress=False)
    trainer.train(3072)
    return statistics.median(seconds(trainer, steps, True) / seconds(trainer, steps, False) for _ in range(ROUNDS)) - 1


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(machine(), "| Added time | Compiled | Uncompiled |", sep="\n")
    for name, settings, steps in (("DQN", our_dqn(), 200), ("PPO", our_ppo(), 1024)):
        compiled, uncompiled = (added_time(settings, steps, compiles) for compiles in (True, False))
        print(f"| {name} | {compiled:.1%} | {uncompiled:.1%} |", flush=True)
