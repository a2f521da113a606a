"""From the same weights, actions and minibatches, `hl.PPO.rsl_rl()` ends at the weights that rsl_rl ends at."""

import runpy
from pathlib import Path

import pytest
import torch
from toys import trainer

import hotloop as hl

pytest.importorskip("rsl_rl")
PEER = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "rsl_peer.py"))
ENVS, STEPS, HIDDEN = 64, 24, (32, 16)


class Fragile(PEER["Springs"]):
    reach = 1.2  # so that episodes terminate within a rollout


def pairs(ours, theirs):
    network = ours.agent.controller.network
    yield ours.agent.controller.distribution.parts[0].std, theirs.alg.actor.distribution.std_param
    for own, model in ((network.actor, theirs.alg.actor), (network.critic, theirs.alg.critic)):
        yield from zip(own.parameters(), model.mlp.parameters(), strict=True)


def largest_difference(ours, theirs):
    return max((own - other).abs().max().item() for own, other in pairs(ours, theirs))


def learn_side_by_side(monkeypatch, rollouts, **changes):
    """rsl_rl plays its own copy of the task. It is only handed our random draws."""
    settings = hl.PPO.rsl_rl(hidden=HIDDEN, normalize_observations=False, **changes)
    ours, task = trainer(Fragile, settings, num_envs=ENVS, total_steps=10**6), Fragile(ENVS, device="cpu")
    theirs = PEER["runner"](task, HIDDEN, normalize=False)
    task.load_state_dict(ours.env.state_dict())
    theirs.env.obs = task.state.clone()
    for own, other in pairs(ours, theirs):
        other.data.copy_(own)
    # rsl_rl shuffles once for all epochs.
    order = torch.randperm(ENVS * STEPS, generator=torch.Generator().manual_seed(0))
    ours.agent.order.copy_(order.view(4, -1))

    def start_epoch():
        ours.agent.position.zero_()

    ours.agent.shuffle = start_epoch
    monkeypatch.setattr(torch, "randperm", lambda *_, **__: order)
    for _ in range(rollouts):
        row = ours.train(ENVS * STEPS)
        theirs.alg.actor.distribution.sample = iter(ours.agent.rows.action.split(ENVS)).__next__
        theirs.alg.update = sampling_nothing(theirs, type(theirs.alg).update)
        theirs.learn(1)
    return ours, theirs, row


def sampling_nothing(theirs, update):
    def without_draws():
        theirs.alg.actor.distribution.sample = lambda: None  # its update draws actions, and ignores them
        theirs.losses, statistics = update(theirs.alg)
        return theirs.losses, statistics

    return without_draws


def test_sixty_updates_end_at_the_same_weights_rate_and_losses(monkeypatch):
    ours, theirs, row = learn_side_by_side(monkeypatch, rollouts=3)
    assert ours.agent.rows.terminated.any() and row["clip_fraction"] > 0 and row["grad_norm"] > 1
    assert row["lr"] == pytest.approx(theirs.alg.learning_rate, rel=1e-5) and row["lr"] != pytest.approx(1e-3)
    assert row["value_loss"] == pytest.approx(theirs.losses["value"], rel=1e-4)
    assert row["policy_loss"] == pytest.approx(theirs.losses["surrogate"], abs=1e-4)
    assert largest_difference(ours, theirs) < 1e-4


@pytest.mark.parametrize("change", [{"value_clip": None}, {"clip_gradients_separately": False}, {"adaptive_kl": None}])
def test_each_of_its_settings_shows_in_that_comparison(monkeypatch, change):
    ours, theirs, _ = learn_side_by_side(monkeypatch, rollouts=1, **change)
    assert largest_difference(ours, theirs) > 1e-3
