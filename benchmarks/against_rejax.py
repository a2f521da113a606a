"""Compiled PPO on a CartPole on the device, beside Rejax, at equal settings, on one core, in processor time."""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from end_to_end import our_ppo
from timing import machine, microseconds_per_call, pin_to_one_core

import hotloop as hl

SIZES = (8, 128, 128), (1024, 32, 8192)  # environments, steps of a rollout, rows of a minibatch
STEPS_A_TURN = 2**17


def ours(num_envs, rollout_steps, minibatch_size):
    settings = dataclasses.replace(our_ppo(), rollout_steps=rollout_steps, minibatch_size=minibatch_size)
    options = {"num_envs": num_envs, "total_steps": 10**9, "device": "cpu", "progress": False, "compile": True}
    return hl.Trainer("hotloop/CartPole-v1", settings, **options)


def theirs(num_envs, rollout_steps, minibatch_size):
    """A function that trains for one turn. It is one compiled loop, with no evaluation and no logging."""
    import jax
    import rejax

    algorithm = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=num_envs,
        num_steps=rollout_steps,
        num_minibatches=num_envs * rollout_steps // minibatch_size,
        num_epochs=4,
        learning_rate=3e-4,
        max_grad_norm=0.5,
        ent_coef=0.0,
    )
    rollouts = STEPS_A_TURN // (num_envs * rollout_steps)
    train = jax.jit(lambda state: jax.lax.fori_loop(0, rollouts, lambda _, x: algorithm.train_iteration(x), state))
    state = algorithm.init_state(jax.random.PRNGKey(0))

    def turn():
        nonlocal state
        state = jax.block_until_ready(train(state))

    return turn


def race(rounds):
    yield "| Environments x steps | Minibatch | hotloop | Rejax | Ratio |\n|---|---|---|---|---|"
    for size in SIZES:
        turns = {"ours": partial(ours(*size).train, STEPS_A_TURN), "theirs": theirs(*size)}
        turns["theirs"]()  # it compiles twice, since its state's types change in the first call
        times = microseconds_per_call(turns, 1, rounds, clock=time.process_time)
        own, peer = (STEPS_A_TURN * 1e6 / taken for taken in times.values())
        yield f"| {size[0]:,} x {size[1]} | {size[2]:,} | {own:,.0f} | {peer:,.0f} | {own / peer:.2f} |"


def seconds_to_third_rollout():
    """The compiler's time is in there too."""
    before = sum(os.times()[:4])
    ours(*SIZES[0]).train(3 * 8 * 128)
    return sum(os.times()[:4]) - before


def starts():
    """Each in a new process. The first finds the cache empty."""
    with tempfile.TemporaryDirectory() as cache:
        for name in ("Cold", "Warm"):
            command, variables = [sys.executable, __file__, "--one-start"], os.environ | {"HOTLOOP_CACHE_DIR": cache}
            seconds = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout
            yield f"{name}, from building the trainer to the end of its third rollout: {float(seconds):.1f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one-start", action="store_true", help="only time this process's start")
    args = parser.parse_args()
    pin_to_one_core()
    if args.one_start:
        print(seconds_to_third_rollout())
    else:
        print(machine(), *race(args.rounds), *starts(), sep="\n")
