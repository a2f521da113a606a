"""The last stage of gpu.py: 16 seeds of PPO on one card, together against in turn."""

import os
from functools import partial

import torch

import hotloop as hl
from hotloop.cli.shared_cards import QUEUES

TARGET = 8  # times sooner, on an H100

os.environ.setdefault(*QUEUES)


def uncompiled(target):
    yield from race(target, (8, 1024), compile=False)


def compiled(target):
    if not target.is_card:
        yield "A rehearsal leaves this out, since the first stage compiles each agent."
        return
    yield from race(target, (8,), compile=True, deterministic=True)


def race(target, sizes, **options):
    """The same trainers both ways, past the warm-up and the capture, with a row of the log every ten rounds.

    The first and the last seed each have a twin that only ever trains alone. More would take too long to compile.
    """
    seeds, rounds = target.size(16, 3), target.size(40, 2)
    settings = target.size(hl.PPO(), hl.PPO(hidden=(8,), rollout_steps=4, minibatch_size=8, epochs=1))
    yield f"| {seeds} seeds of PPO on the device | In turn, s | Together, s | Times sooner; target {TARGET} | Equal |"
    yield "|---|---|---|---|---|"
    for num_envs in target.size(sizes, (2,)):
        build = partial(
            target.trainer, "hotloop/CartPole-v1", settings, num_envs=num_envs, total_steps=10**9, **options
        )
        trainers, twins = [build(seed=seed) for seed in range(seeds)], [build(seed=0), build(seed=seeds - 1)]
        size = trainers[0].agent.round_steps * num_envs
        for trainer in trainers + twins:
            trainer.log_every = 10 * size
        hl.train_together(trainers, 5 * size)
        slow, quick = (target.seconds(partial(way, trainers, rounds * size)) for way in (in_turn, hl.train_together))
        in_turn(twins, (5 + 2 * rounds) * size)
        are_equal = all(map(have_the_same_state, twins, (trainers[0], trainers[-1])))
        name = f"{num_envs:,} CartPoles, {rounds * size:,} steps each"
        yield f"| {name} | {slow:.2f} | {quick:.2f} | **{slow / quick:.1f}** | {'yes' if are_equal else 'NO'} |"
        assert are_equal, "Training together has changed a run."
        for trainer in trainers + twins:
            trainer.close()


def in_turn(trainers, steps):
    for trainer in trainers:
        trainer.train(steps)


def have_the_same_state(first, second):
    wanted, found = first.agent.state_dict(), second.agent.state_dict()
    return all(torch.equal(x, found[name]) for name, x in wanted.items())
