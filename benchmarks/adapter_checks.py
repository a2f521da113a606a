"""What must hold of every adapter. A check raises if it does not, and otherwise says what it saw."""

import functools
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

import hotloop as hl
from hotloop.envs.base import check_start, random_actions
from hotloop.spaces.structure import space_tree
from hotloop.spaces.values import checked_arrays
from hotloop.trees import tree_leaves, tree_map

SEED, OTHER_SEED = 3, 100


class Played(NamedTuple):
    env: hl.envs.TensorEnv  # closed
    start: object
    actions: torch.Tensor  # [steps, rows, ...], like each part of the outcomes
    outcomes: hl.envs.Outcome
    spared_the_global_generator: bool


def play(case, seed):
    """A new environment, with the same random actions whatever its seed."""
    with closing(hl.envs.make_env(case.make(seed), case.num_envs, "cpu")) as env:
        choose = random_actions(env, 0)
        actions, before = torch.stack([choose(None) for _ in range(case.steps)]), torch.get_rng_state()
        env.is_evaluated = case.whole_episodes
        start = tree_map(torch.clone, check_start(env, env.reset(seed))[0])
        outcomes = tree_map(lambda *x: torch.stack(x), *[tree_map(torch.clone, env.step(action)) for action in actions])
        return Played(env, start, actions, outcomes, torch.equal(torch.get_rng_state(), before))


first_play = functools.cache(lambda case: play(case, SEED))


def require(condition, fault):
    if not condition:
        raise AssertionError(fault)


def rows_differ(first, second):
    """[steps, rows] flags, of two trees of observations."""
    flags = tree_map(lambda x, y: (x != y).reshape(*x.shape[:2], -1).any(2), first, second)
    return torch.stack(tree_leaves(flags)).any(0)


def contract(case):
    env, _, _, o, _ = first_play(case)
    require(type(env).__name__ == case.adapter, f"hotloop chose {type(env).__name__}, not {case.adapter}")
    for name, dtype in {
        "reward": torch.float32,
        **dict.fromkeys(("terminated", "truncated", "valid"), torch.bool),
    }.items():
        x = getattr(o, name)
        require(x.dtype == dtype and x.shape == (case.steps, env.num_envs), f"{name} is {x.dtype} {tuple(x.shape[1:])}")
    for obs in (o.obs, o.next_obs):
        checked_arrays(space_tree(env.observation_space), tree_map(lambda x: x.flatten(0, 1), obs), batched=True)
    ended = o.terminated | o.truncated
    require(not (rows_differ(o.obs, o.next_obs) & ~ended).any(), "obs and next_obs differ within an episode")
    require(o.valid[0].all() and (o.valid[1:] | ended[:-1]).all(), "a filler row does not follow an episode's end")
    require(not o.reward[~o.valid].any(), "a filler row has a reward")
    has_restarted = rows_differ(o.obs, o.next_obs)[:-1] | ~o.valid[1:]
    require(has_restarted[ended[:-1]].all(), "an episode's end is followed by neither a new start nor a filler row")
    return f"{env.num_envs} rows through {case.adapter} for {case.steps} steps, with {int(ended.sum())} ends"


def seeding(case):
    first, again, other = first_play(case), play(case, SEED), play(case, OTHER_SEED)
    torch.testing.assert_close(again.outcomes, first.outcomes, rtol=0, atol=0, msg="the same seed gave other steps")
    require(rows_differ(first.outcomes.obs, other.outcomes.obs).any(), "another seed gave the same steps")
    require(first.spared_the_global_generator, "torch's global generator has moved")
    return "the same seed repeats every step, and another does not"


def endings(case):
    _, start, actions, o, _ = first_play(case)
    seen, compared = {"terminated": 0, "truncated": 0}, 0
    rows = case.reference(SEED, actions.numpy(), start)
    require(len(rows) == o.reward.shape[1], f"the package has {len(rows)} rows")
    for row, steps in enumerate(rows):
        length = next((age for age, step in enumerate(steps, 1) if step[2] or step[3]), None)
        require(length, f"the package's row {row} has not ended")
        for age, expected in enumerate(steps[:length]):
            for name, theirs in zip(("next_obs", "reward", "terminated", "truncated"), expected, strict=True):
                own = tree_map(lambda x, at=(age, row): x[at], getattr(o, name))
                theirs = tree_map(lambda x, y: torch.as_tensor(np.array(y)).to(x.dtype), own, theirs)
                where = f"{name} of row {row} is not the package's at step {age + 1} of {length}"
                torch.testing.assert_close(own, theirs, rtol=0, atol=case.tolerance, msg=where)
        seen["terminated" if steps[length - 1][2] else "truncated"] += 1
        compared += length
    require(all(seen[kind] for kind in case.endings), f"not every kind of end was compared: {seen}")
    return (
        f"{compared} steps equal the package's, with {seen['terminated']} terminations and {seen['truncated']} limits"
    )


def training(case):
    (env, algorithm), steps, rows = case.training(), case.training_steps, []
    options = {"num_envs": case.num_envs, "device": "cpu", "log_every": steps // 5, "progress": False}
    with hl.Trainer(env, algorithm, on_log=rows.append, **options) as trainer:
        before = [weight.clone() for weight in trainer.agent.controller.parameters()]
        trainer.train(steps)
        after = list(trainer.agent.controller.parameters())
    require(all(x.isfinite().all() for x in after), "a weight is not finite")
    require(not all(map(torch.equal, before, after)), "no weight has changed")
    returns = [row["episode_return"] for row in rows if row["episodes"]]
    require(returns, "no episode was logged")
    if case.goal is None:
        return f"{trainer.updates} updates in {steps:,} steps, which are too few to learn from"
    progress = f"in the fifths of {steps:,} steps, the return was {', '.join(f'{x:.3g}' for x in returns)}"
    require(returns[0] < case.goal <= returns[-1], f"{progress}, and so did not pass {case.goal}")
    return progress


CHECKS = contract, seeding, endings, training
