"""Trainers that share a card, or a CPU that takes turns as a card's host does."""

import pytest
import torch
from torch import nn
from toys import Counter, assert_same, savable_cartpole, small_dqn, small_fmq, small_ppo, snapshot, trainer

import hotloop as hl
from hotloop.errors import FailedRunsError
from hotloop.io.archive import Archive
from hotloop.testing.agreement import graphs_for


def with_dropout(space):
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5))


CASES = [
    ("hotloop/CartPole-v1", small_ppo(encoder=with_dropout)),
    ("hotloop/CartPole-v1", small_ppo(encoder=with_dropout)),
    ("hotloop/CartPole-v1", small_dqn()),
    (savable_cartpole, small_dqn(encoder=with_dropout)),
    ("hotloop/Pendulum-v1", small_fmq(chunk=3, updates_per_step=0.1)),
]


def without_speed(row):
    return row | {"steps_per_second": 0}


def test_each_gets_what_it_gets_alone_and_they_take_turns(device, as_on_card, tmp_path):
    def outcomes(way, train):
        rows, order, runs = [[] for _ in CASES], [], []
        for seed, case in enumerate(CASES):
            options = {"num_envs": 2, "seed": seed, "device": device, "capture": graphs_for(device), "log_every": 48}
            options |= {"run_dir": tmp_path / way / str(seed), "checkpoint_every": 96, "tensorboard": False}
            options["on_log"] = lambda row, seed=seed: (rows[seed].append(without_speed(row)), order.append(seed))
            options["on_rollout"] = lambda run: run.log(rounds=run.steps)
            runs.append(trainer(*case, total_steps=160, **options))
        last = [without_speed(row) for row in train(runs)]
        saved = [Archive(tmp_path / way / str(n) / "checkpoint").read("rank0") for n in range(len(runs))]
        later = [without_speed(run.train()) for run in runs]
        return order, (rows, last, saved, later, [snapshot(run.engine.modules()) for run in runs])

    before = torch.get_rng_state()
    order, together = outcomes("together", lambda runs: hl.train_together(runs, 130))
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(together, outcomes("alone", lambda runs: [run.train(130) for run in runs])[1])
    assert order[: 3 * len(CASES)] != sorted(order[: 3 * len(CASES)])


class Breaking(Counter):
    def step(self, action):
        if self.obs[0] == 30:
            raise ZeroDivisionError("broken")
        return super().step(action)


def test_one_that_fails_is_saved_and_named_and_leaves_the_others_whole(device, as_on_card, tmp_path):
    def build(env, name):
        return trainer(env, small_dqn(), device=device, run_dir=tmp_path / name, tensorboard=False)

    runs = [build(savable_cartpole, "whole"), build(Breaking(100), "broken")]
    with pytest.raises(
        FailedRunsError, match=r"1 of 2 .*\ntrainers\[1\] \(seed 0\): ZeroDivisionError: broken"
    ) as seen:
        hl.train_together(runs, 60)
    assert list(seen.value.failures) == [1] and seen.value.__cause__ is seen.value.failures[1]
    assert [run.steps for run in runs] == [60, 30] and (tmp_path / "broken" / "checkpoint").exists()
    (alone := build(savable_cartpole, "alone")).train(60)
    for whole in (runs[0], hl.Trainer.load(tmp_path / "whole" / "checkpoint", savable_cartpole)):
        assert_same(snapshot(whole.agent), snapshot(alone.agent))
