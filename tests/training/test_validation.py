"""The loss on held-out episodes, and the best policy that it chooses."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from toys import Anything, assert_same, random_play, small_bc, small_dqn, snapshot, trainer

import hotloop as hl
from hotloop.agents import BCAgent
from hotloop.errors import DatasetError, FieldError, SettingError
from hotloop.training import validation as limits


def noise(seed, episodes=4, steps=8, scale=1.0):
    """Nothing can be learned from it, so a network soon overfits."""
    rng = np.random.default_rng(seed)  # its actions are clipped, so that their inferred bounds are -scale and scale
    return hl.OfflineDataset.from_episodes(
        {
            "observations": rng.normal(size=(steps + 1, 6)),
            "actions": scale * rng.uniform(-1.3, 1.3, (steps, 2)).clip(-1, 1),
        }
        for _ in range(episodes)
    )


def overfitting(algorithm=None, **options):
    rows = []
    options = {"dataset": noise(0), "validation": noise(1), "pretrain_updates": 60, "log_every": 5} | options
    return trainer(options.pop("env", None), algorithm or small_bc(lr=0.01), on_log=rows.append, **options), rows


def losses(rows):
    return [row["validation_loss"] for row in rows]


def with_agent(agent, **settings):
    return type("Own", (hl.BC,), {"build": lambda self, *args: agent(self, *args)})(**vars(small_bc(**settings)))


def test_the_loss_is_that_of_the_held_out_episodes():
    table = (held_out := random_play("CartPole-v1")).transitions()
    run = trainer("CartPole-v1", small_bc(), dataset=random_play("CartPole-v1", 3), validation=held_out)
    row = run.pretrain(5)
    expected = nn.functional.cross_entropy(run.agent.controller(table.obs), table.action)
    assert row["validation_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("has_folder", [False, True])
def test_the_lowest_loss_chooses_the_best_policy_also_across_a_resume(has_folder, tmp_path):
    whole, expected = overfitting(small_bc(lr=0.002, hidden=(64,)))
    whole.pretrain()
    lowest = np.argmin(losses(expected))
    assert lowest < 8
    run, rows = overfitting(whole.algorithm, run_dir=tmp_path / "run" if has_folder else None)
    run.pretrain(45)
    run.save(tmp_path / "saved")
    run = hl.Trainer.load(tmp_path / "saved", on_log=rows.append)
    run.pretrain()
    assert losses(rows) == losses(expected)
    for policy in [
        whole.best_policy(),
        run.best_policy(),
        *[hl.load_policy(tmp_path / "run/best") for _ in range(has_folder)],
    ]:
        assert_same(snapshot(policy.controller), snapshot(whole.best_policy().controller))
        with torch.no_grad():
            table = noise(1).transitions()
            errors = policy.controller(table.obs.float().to(policy.device)).cpu() - table.action
        assert float(0.5 * errors.square().sum(1).mean()) == pytest.approx(losses(rows)[lowest], rel=1e-5)


class Noisy(BCAgent):
    def validation_loss(self, store, slots, generator):
        assert not self.controller.training and not torch.is_grad_enabled()
        return torch.rand(len(slots), generator=generator) + torch.rand(len(slots)) + slots


def test_windows_and_noise_are_fixed_and_training_is_left_alone(monkeypatch):
    monkeypatch.setattr(limits, "WINDOWS", 9)
    head = lambda inputs, outputs: nn.Sequential(nn.Dropout(0.5), nn.Linear(inputs, outputs))  # noqa: E731
    algorithm, before = with_agent(Noisy, head=head), torch.get_rng_state()
    (run, rows), (other_seed, others), (plain, _) = (
        overfitting(algorithm, **options) for options in ({}, {"seed": 1}, {"validation": None})
    )
    for each in (run, other_seed, plain):
        each.pretrain(20)
    assert len(set(losses(rows + others))) == 1 and torch.equal(before, torch.get_rng_state())
    assert_same(snapshot(run.engine.modules()), snapshot(plain.engine.modules()))


def test_evaluation_outranks_validation_and_a_change_of_judge_begins_again(tmp_path):
    env = partial(Anything, Box(-np.inf, np.inf, (6,)), Box(-1, 1, (2,)), lambda obs, action: -abs(action).sum() - 99)
    run, rows = overfitting(env=env, run_dir=tmp_path, eval_episodes=2)
    run.pretrain(10)
    run.save(tmp_path / "checkpoint")
    run = hl.Trainer.load(tmp_path, env, eval_every=5, on_log=rows.append)
    run.pretrain(20)
    assert hl.evaluate(run.best_policy(), env, 2).mean_return == max(row["eval_return"] for row in rows[2:])
    assert len(losses(rows)) == 6 and (tmp_path / "best.1").exists()


def test_other_episodes_begin_the_choice_again_and_the_same_ones_do_not(tmp_path):
    run, _ = overfitting()
    run.pretrain(50)
    run.save(tmp_path)
    again = hl.Trainer.load(tmp_path, validation=noise(1))
    assert_same(snapshot(again.best_policy().controller), snapshot(run.best_policy().controller))
    with pytest.raises(SettingError, match="No policy has been scored"):
        hl.Trainer.load(tmp_path, validation=noise(2)).best_policy()
    assert "validation_loss" not in hl.Trainer.load(tmp_path, validation=None).pretrain(1)


@pytest.mark.parametrize(("limit", "value", "episodes"), [("MOST_TRANSITIONS", 24, 3), ("MOST_BYTES", 10, 1)])
def test_only_some_episodes_of_a_large_set_are_kept(limit, value, episodes, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    run, _ = overfitting(validation=noise(1, episodes=50))
    assert len(run._validation.store) == 8 * episodes


def test_held_out_actions_may_pass_the_bounds_that_were_inferred_from_the_others():
    run, _ = overfitting(validation=noise(1, scale=3))
    expected = noise(1, scale=3).transitions().action.clamp(-1, 1).float()
    assert_same(run._validation.episodes.action[run._validation.slots], expected, 1e-5)
    assert math.isfinite(run.pretrain(1)["validation_loss"])


def test_what_cannot_be_validated_is_refused_with_the_remedy():
    dataset, held_out = random_play("CartPole-v1").split(0.5)
    with pytest.raises(SettingError, match=r"DQN has no validation loss.*eval_every"):
        trainer(None, small_dqn(), dataset=dataset, validation=held_out)
    with pytest.raises(SettingError, match="needs a dataset"):
        trainer("CartPole-v1", small_dqn(), validation=held_out)
    for wrong in (0.1, "held_out.npz", dataset):
        with pytest.raises(SettingError, match=r"dataset\.split"):
            trainer(None, small_bc(), dataset=dataset, validation=wrong)
    with pytest.raises(DatasetError, match="observations have shape"):
        trainer(None, small_bc(), dataset=dataset, validation=noise(0))
    averaging = type("Averaging", (BCAgent,), {"validation_loss": lambda *_: torch.tensor(1.0)})
    with pytest.raises(FieldError, match="validation_loss must give"):
        overfitting(with_agent(averaging))[0].pretrain(1)
